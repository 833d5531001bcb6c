"""Metrics, guards, and scores on recordings."""
