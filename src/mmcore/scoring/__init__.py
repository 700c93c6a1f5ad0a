"""Scoring of feature vectors, and score normalization."""
