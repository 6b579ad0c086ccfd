"""Solves problems on the host with NumPy's BLAS."""
