"""Measurement of a model's latency, memory and energy on this machine, and checks against a target's budgets."""
