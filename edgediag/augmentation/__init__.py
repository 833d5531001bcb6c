"""Draws random windows from recordings, and varies or disturbs them."""
