"""Searching a population of harnesses: ranking versions, choosing parents, and editing that strategy."""
