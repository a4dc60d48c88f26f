"""Telling the format of a log's file from its name and its first lines."""

import itertools
import re
from collections import Counter
from pathlib import Path
from typing import Literal

from sapwood.logs.dialects import dialect_of
from sapwood.logs.lines import parse_json, read_lines, read_start
from sapwood.logs.messages import holds_conversations
from sapwood.logs.trl import is_completions
from sapwood.logs.values import to_dict

FileKind = Literal[
    "trl state",
    "trl completions",
    "verl logger",
    "verl dump",
    "verifiers results",
    "verifiers traces",
    "atif",
    "episodes",
    "messages",
    "metrics",
    "csv",
    "events",
    "console",
]

READABLE_FORMATS = """\
  Sapwood      the folder of a run or an evaluation
  TRL          its output folder, trainer_state.json, completions/*.parquet, or its console output
  verl         its console output, the file logger's .jsonl, or a folder of rollout dumps
  verifiers    results.jsonl or traces.jsonl, or their folder
  Harbor       an ATIF trajectory.json, or the folder of a trial or a job
  TensorBoard  event files that one of these wrote
  Any other    JSON Lines or CSV with OpenAI messages or completions; name its fields with --field"""

_SNIFFED_CHARACTERS = 1_000_000
_SNIFFED_LINES = 20
_JSON = re.compile(r'(\[\s*)?\{\s*"(?!stream_name)')  # but not Kaggle's wrapping of a console
# The keys that a file's first object must all have. The first kind that fits is taken.
_KEYS: dict[FileKind, set[str]] = {
    "trl state": {"log_history"},
    "atif": {"schema_version", "agent"},
    "episodes": {"group_id", "turns", "seed"},
    "verifiers traces": {"traces"},
    "verl logger": {"step", "data"},
    "verl dump": {"input", "output", "score", "step"},
}
_VERIFIERS_KEYS = {"example_id", "task", "info", "is_completed"}


def kind_of(path: Path) -> FileKind | None:
    """Return a file's format, or None if it is no log."""
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}  # the last may be .gz
    if "tfevents" in path.name:
        return "events"
    if ".parquet" in suffixes:
        return "trl completions" if is_completions(path) else None
    if suffixes & {".csv", ".tsv"}:
        header = read_start(path, _SNIFFED_CHARACTERS).partition("\n")[0]
        return "metrics" if dialect_of(re.split(r'[",;\t]+', header)) else "csv"
    start = read_start(path).lstrip()
    if "\0" in start or not start:
        return None
    is_json = ".jsonl" in suffixes or _JSON.match(start)
    if ".ipynb" in suffixes or not is_json:
        return "console"  # any text may be one, and only reading it can tell
    return _kind_by_keys(_first_keys(path))


def _first_keys(path: Path) -> set[str]:
    """Return the keys of the first row, or else of as much of the first object as a quick look shows."""
    first = None
    for line in itertools.islice(read_lines(path, Counter()), _SNIFFED_LINES):
        if line.startswith("{"):
            first = parse_json(line.rstrip(", \n"))
            break
    if not first:
        start = read_start(path, _SNIFFED_CHARACTERS).lstrip().removeprefix("[")
        first = parse_json(start, cut=True)
    return set(to_dict(first))


def _kind_by_keys(keys: set[str]) -> FileKind | None:
    for kind, required in _KEYS.items():
        if required <= keys:
            return kind
    if "task_name" in keys and keys & {"trial_name", "verifier_result", "exception_info"}:  # a result.json
        return "atif"
    if {"nodes", "agent"} <= keys:  # one trace to a line
        return "verifiers traces"
    if {"prompt", "completion", "reward"} <= keys and keys & _VERIFIERS_KEYS and "step" not in keys:
        return "verifiers results"
    if dialect_of(keys):
        return "metrics"
    return "messages" if holds_conversations(keys) else None
