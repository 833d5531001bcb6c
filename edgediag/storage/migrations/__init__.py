"""Converts the files of earlier releases to the current form on loading. No other module knows an old format."""
