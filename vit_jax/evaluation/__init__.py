"""Batched inference and evaluators."""
