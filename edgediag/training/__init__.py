"""The training loop, the losses and relations, the built-in architectures, and `train`."""
