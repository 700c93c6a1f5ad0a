"""Corpora and generated data sets."""
