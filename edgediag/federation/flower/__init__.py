"""The Flower app that runs a relation or block-wise federation over a network. docs/flower.md describes the setup."""
