"""Architectures: a frozen spec, a module and named variants for each family."""
