"""Checks that measure a world's depth, and find which of its parts is at fault."""
