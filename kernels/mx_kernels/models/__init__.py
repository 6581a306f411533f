"""Whole models: quantizing, loading and saving."""
