"""Converts a user's model or a teacher file to a graph."""
