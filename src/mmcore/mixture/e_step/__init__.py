"""The E step: from a dataset and parameters to sufficient statistics and per-row scores."""
