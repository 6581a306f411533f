"""Decides once how a problem runs: settings, backends and tiles."""
