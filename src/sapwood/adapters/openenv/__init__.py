"""The environments of OpenEnv servers."""

from sapwood.adapters.openenv.env import OpenEnv

__all__ = ["OpenEnv"]
