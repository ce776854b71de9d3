"""Mappings between native parameter names and other libraries', per model family."""
