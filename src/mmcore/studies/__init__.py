"""Experiments that return plain data."""
