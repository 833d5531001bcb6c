"""Recordings in memory: their types, resampling, windows and the simulator."""
