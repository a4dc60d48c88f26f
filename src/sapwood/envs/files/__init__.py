"""Reads task files, as people really save them.

A reader turns a file into records (`rows`): `documents` for JSON, `tables` for CSV, `workbooks` for Excel,
and `arrow` for Parquet and Hugging Face data sets. `tasks` makes tasks of the records, with a layout that
sees them by their `columns`. `conversations` reads demonstrations, and `workspaces` the files of terminal
tasks.
"""

from sapwood.envs.files.tasks import FileReport, read_alike, read_file, read_tasks

__all__ = ["FileReport", "read_alike", "read_file", "read_tasks"]
