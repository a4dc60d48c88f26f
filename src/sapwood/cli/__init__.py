"""The command line. Each command is a thin call of a Python function."""

from sapwood.cli.app import main

__all__ = ["main"]
