"""From a path to a `Log`, which joins a run's metrics with its episodes."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sapwood.core.errors import InputError, suggest
from sapwood.logs import episodes, harbor, messages, own, trl, verifiers, verl
from sapwood.logs.dialects import dialect_of, reading
from sapwood.logs.files import Files, files_in
from sapwood.logs.kinds import READ, Kind
from sapwood.logs.lines import records
from sapwood.logs.metrics import metrics_in
from sapwood.logs.records import Framework, Log, Rollout
from sapwood.logs.success import judge_of, success_channel
from sapwood.runs.archive import run_folder_in

SAMPLE = 3000  # episodes that show what the rewards mean

# The kinds that hold episodes. A folder is read for the first that it has.
_WRITERS: dict[Kind, Framework] = {
    "episodes": "sapwood",
    "trl completions": "trl",
    "verl dump": "verl",
    "verifiers results": "verifiers",
    "verifiers traces": "verifiers",
    "atif": "harbor",
    "messages": "other",
    "csv": "other",
}
_ONE_BY_ONE: dict[Kind, Callable[[Path, Counter[str]], Iterator[Rollout]]] = {
    "episodes": episodes.read_episodes,
    "verifiers results": verifiers.read_results,
    "verifiers traces": verifiers.read_traces,
}


def open_log(
    path: str | Path, also: Sequence[str | Path] = (), fields: Mapping[str, str] | None = None
) -> Log:
    """`also` are files or folders of the same run. `fields` name the columns of a log of conversations."""
    paths = [Path(p).expanduser() for p in (path, *also)]
    fields = fields or {}
    notes = Counter[str]()
    messages.check_fields(fields)
    for missing in (p for p in paths if not (p.is_file() or p.is_dir())):
        raise InputError(f"There is no file or folder {missing}. Give the path of a run or a log.")
    if own.is_own(run := run_folder_in(paths[0])):
        return own.open_run(run, *paths[1:])
    files = files_in(paths, fields)
    steps = metrics_in(files, notes)
    dialect = dialect_of({key for values in steps.values() for key in values})
    readings = [reading(dialect, *line) for line in steps.items()] if dialect else []
    rewards = {name for one in readings for name in one.channels}

    kind: Kind = next((kind for kind in _WRITERS if files[kind]), "messages")
    read = functools.partial(_rollouts, kind, files, fields, rewards)
    sample = [replace(r, prompt="", moves=()) for r in itertools.islice(read(Counter()), SAMPLE)]
    if not (readings or sample):
        raise InputError(f"{paths[0]} holds no log that Sapwood can read. It reads:\n{READ}")
    if _WRITERS[kind] == "other" and readings and all(rollout.reward is None for rollout in sample):
        files[kind] = []  # a data set that lies beside the log
    has_fields = _WRITERS[kind] == "other" and bool(sample)
    channel = _success_channel({} if has_fields else fields, rewards, sample)
    success = judge_of(sample, channel)
    is_inferred = kind != "episodes" or bool(fields)  # our own say so if they have no success
    is_all_held_out = all(rollout.held_out for rollout in sample)

    def rollouts() -> Iterator[Rollout]:
        for rollout in read(notes):
            if is_inferred and rollout.success is None and rollout.reward is not None:
                rollout.success = success(rollout)
            rollout.held_out &= not (is_all_held_out and kind == "verifiers traces")
            yield rollout

    return Log(paths[0], dialect or _WRITERS[kind], readings, rollouts, notes, channel)


def _success_channel(fields: Mapping[str, str], rewards: set[str], sample: Sequence[Rollout]) -> str | None:
    names = rewards or {name for rollout in sample for name in rollout.channels}
    if fields.keys() - {"success"}:
        raise InputError(
            "This log has fields of its own. --field can only name its success, as success=NAME."
        )
    if (named := fields.get("success")) and named not in names:
        hint = suggest(named, names) if names else "It has only a total."
        raise InputError(f"This log has no reward named {named}. {hint}")
    return named or success_channel(sorted(names), are_rewards=bool(rewards))


def _rollouts(
    kind: Kind, files: Files, fields: Mapping[str, str], rewards: set[str], notes: Counter[str]
) -> Iterator[Rollout]:
    paths = files[kind]
    if kind == "trl completions":
        return trl.read_completions(paths, notes, rewards)
    if kind == "verl dump":
        return verl.read_dumps(paths, notes)
    if kind == "atif":
        return harbor.read_trajectories(paths, notes)
    if kind in _ONE_BY_ONE:
        return (rollout for path in paths for rollout in _ONE_BY_ONE[kind](path, notes))
    tables = (messages.csv_records(p, fields) if kind == "csv" else records(p, notes) for p in paths)
    return messages.read_messages(itertools.chain.from_iterable(tables), fields if paths else {}, notes)
