"""Task files, as people really save them."""

from sapwood.envs.files.tasks import FileReport, read_alike, read_file, read_tasks

__all__ = ["FileReport", "read_alike", "read_file", "read_tasks"]
