"""Evaluating a model, and checking an environment."""
