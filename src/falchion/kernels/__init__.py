"""Whole kernels, assembled from the parts below. Each reads top to bottom."""
