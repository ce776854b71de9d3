"""Readers and writers for other libraries' checkpoint formats."""
