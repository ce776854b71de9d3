"""Devices, sharding and multi-process execution."""
