"""A population of harnesses: ranking them, choosing parents and commits, and the meta level."""
