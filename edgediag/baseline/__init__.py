"""A bundle from healthy recordings alone: fixed features, and a novelty model over them. Nothing here needs torch."""
