"""Task files, as people really save them."""

from sapwood.envs.files.tasks import read_tasks

__all__ = ["read_tasks"]
