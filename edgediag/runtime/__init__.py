"""Diagnosing windows, streams and recordings with a bundle."""
