"""Renders a bundle as C for a microcontroller, measures its memory, and runs it on the host or in an emulator."""
