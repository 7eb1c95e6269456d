"""Gram matrices and features on a Dask cluster."""
