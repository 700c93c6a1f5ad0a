"""Initial parameters, from k-means on a bounded subsample."""
