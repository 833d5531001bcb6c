"""The tensorrt backend: building engines, caching them, and running them without torch."""
