"""Environments: the built-in ones, loading a user's, and running them under deadlines."""
