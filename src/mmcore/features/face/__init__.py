"""Descriptors of faces."""
