"""Environments whose state is a SQLite database, and whose score is a diff of its rows."""
