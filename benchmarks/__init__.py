"""Measurements. Nothing here ships in the package."""
