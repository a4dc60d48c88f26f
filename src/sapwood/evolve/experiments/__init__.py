"""Scoring a baseline and its candidates on the same tasks, so that the gate can compare them."""
