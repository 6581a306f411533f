"""Decides which layers run on our kernels, and runs them."""
