"""Benchmarks against other libraries. Run them from the checkout: python -m benchmarks.step"""
