"""Task files, as people really save them."""

from sapwood.envs.files.tasks import Reading, read_alike, read_file, read_tasks

__all__ = ["Reading", "read_alike", "read_file", "read_tasks"]
