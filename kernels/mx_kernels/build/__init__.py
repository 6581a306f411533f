"""Compilers, and the cache of built kernels."""
