"""The native backend: C that is generated for a model's exact shapes, built on this machine and loaded into Python."""
