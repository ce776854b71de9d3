"""Interpretability and robustness measurements of trained models."""
