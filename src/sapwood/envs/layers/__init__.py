"""Layers wrap an environment in play. They see its calls and never its state."""
