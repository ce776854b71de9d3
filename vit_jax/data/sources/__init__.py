"""Readers for each dataset format."""
