"""The monitoring service: sample sources, a state per machine, and event outputs. It does not import torch."""
