"""Datasets, transforms and data loaders, in NumPy."""
