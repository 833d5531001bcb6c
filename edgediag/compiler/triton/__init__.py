"""The Triton renderer: it runs a plan's steps as launches of one kernel."""
