"""The bundle, and how any file is checksummed and written atomically. None of it needs torch."""
