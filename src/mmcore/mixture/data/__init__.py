"""Observations with their errors, projections and weights, in memory or in Dask arrays."""
