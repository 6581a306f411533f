"""Tuning, warming the cache, and timing."""
