"""Loads labelled data sets, and splits them into fitting and held-out subsets."""
