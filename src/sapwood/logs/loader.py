"""Opening a path as a `Log`, which joins a run's metrics with its episodes."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sapwood.core.errors import InputError, suggest
from sapwood.logs import episodes, harbor, messages, own_runs, trl, verifiers, verl
from sapwood.logs.dialects import dialect_of, parse_metrics
from sapwood.logs.files import Files, find_files
from sapwood.logs.kinds import READABLE_FORMATS, FileKind
from sapwood.logs.lines import read_records
from sapwood.logs.metrics import read_metrics
from sapwood.logs.records import Framework, Log, Rollout
from sapwood.logs.success import success_channel, success_rule
from sapwood.runs.archive import run_folder_in

SAMPLE = 3000  # episodes that are read first, to see what the rewards mean

# The kinds of file that hold episodes, and who writes them. A folder is read for the first that it has.
_WRITERS: dict[FileKind, Framework] = {
    "episodes": "sapwood",
    "trl completions": "trl",
    "verl dump": "verl",
    "verifiers results": "verifiers",
    "verifiers traces": "verifiers",
    "atif": "harbor",
    "messages": "other",
    "csv": "other",
}
# The readers that need to see only one file at a time.
_FILE_READERS: dict[FileKind, Callable[[Path, Counter[str]], Iterator[Rollout]]] = {
    "episodes": episodes.read_episodes,
    "verifiers results": verifiers.read_results,
    "verifiers traces": verifiers.read_traces,
}


def open_log(
    path: str | Path, also: Sequence[str | Path] = (), fields: Mapping[str, str] | None = None
) -> Log:
    """Open a run's folder or a log of any known format.

    `also` are more files or folders of the same run. `fields` name the columns of a log of conversations.
    """
    fields = fields or {}
    messages.check_fields(fields)
    paths = [Path(name).expanduser() for name in (path, *also)]
    for place in paths:
        if not (place.is_file() or place.is_dir()):
            raise InputError(f"There is no file or folder {place}. Give the path of a run or a log.")
    run = run_folder_in(paths[0])
    if own_runs.is_own_folder(run):
        return own_runs.open_run_log(run, *paths[1:])
    return _open_files(paths, fields)


def _open_files(paths: Sequence[Path], fields: Mapping[str, str]) -> Log:
    notes = Counter[str]()
    files = find_files(paths, fields)

    # The metrics are small, and are read whole.
    steps = read_metrics(files, notes)
    dialect = dialect_of({key for values in steps.values() for key in values})
    metrics = [parse_metrics(dialect, step, values) for step, values in steps.items()] if dialect else []
    reward_names = {name for row in metrics for name in row.channels}

    # The episodes may not fit in memory. Only a sample is read now, without its text.
    kind = _episode_kind(files)
    read = functools.partial(_read_rollouts, kind, files, fields, reward_names)
    # The sample has notes of its own, or its damaged lines would be counted twice.
    sample = [replace(rollout, prompt="", moves=()) for rollout in itertools.islice(read(Counter()), SAMPLE)]
    if not (metrics or sample):
        raise InputError(f"{paths[0]} holds no log that Sapwood can read. It reads:\n{READABLE_FORMATS}")
    is_generic = _WRITERS[kind] == "other"
    if is_generic and metrics and all(rollout.reward is None for rollout in sample):
        files[kind] = []  # it is a dataset that lies beside the log

    # The reader of conversations has applied --field itself. For any other log it names a reward.
    reward_fields = {} if is_generic and sample else fields
    channel = _success_channel(reward_fields, reward_names, sample)
    success_of = success_rule(sample, channel)
    infers_success = kind != "episodes" or bool(fields)  # Sapwood's episodes say so if they have none
    # Traces that are all of evaluations are the run itself, and not its held-out score.
    is_evaluation = kind == "verifiers traces" and all(rollout.held_out for rollout in sample)

    def rollouts() -> Iterator[Rollout]:
        for rollout in read(notes):
            if infers_success and rollout.success is None and rollout.reward is not None:
                rollout.success = success_of(rollout)
            if is_evaluation:
                rollout.held_out = False
            yield rollout

    return Log(paths[0], dialect or _WRITERS[kind], metrics, rollouts, notes, success_channel=channel)


def _episode_kind(files: Files) -> FileKind:
    for kind in _WRITERS:
        if files[kind]:
            return kind
    return "messages"


def _success_channel(
    fields: Mapping[str, str], reward_names: set[str], sample: Sequence[Rollout]
) -> str | None:
    if fields.keys() - {"success"}:
        raise InputError(
            "This log has fields of its own. --field can only name its success, as success=NAME."
        )
    names = reward_names or {name for rollout in sample for name in rollout.channels}
    named = fields.get("success")
    if named and named not in names:
        hint = suggest(named, names) if names else "It has only a total."
        raise InputError(f"This log has no reward named {named}. {hint}")
    return named or success_channel(sorted(names), are_rewards=bool(reward_names))


def _read_rollouts(
    kind: FileKind, files: Files, fields: Mapping[str, str], reward_names: set[str], notes: Counter[str]
) -> Iterator[Rollout]:
    paths = files[kind]
    if not paths:
        return iter(())
    if kind == "trl completions":
        return trl.read_completions(paths, notes, reward_names)
    if kind == "verl dump":
        return verl.read_dumps(paths, notes)
    if kind == "atif":
        return harbor.read_trajectories(paths, notes)
    if kind in _FILE_READERS:
        return (rollout for path in paths for rollout in _FILE_READERS[kind](path, notes))
    if kind == "csv":
        rows = (row for path in paths for row in messages.csv_records(path, fields))
    else:
        rows = (row for path in paths for row in read_records(path, notes))
    return messages.read_messages(rows, fields, notes)
