"""Decoders from media files to arrays."""
