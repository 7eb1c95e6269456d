"""Matrices and features on the workers of a Dask cluster. Only `connection` may be imported without the extra."""
