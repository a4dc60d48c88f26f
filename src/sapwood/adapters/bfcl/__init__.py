"""The Berkeley Function Calling Leaderboard."""

from sapwood.adapters.bfcl.env import Bfcl

__all__ = ["Bfcl"]
