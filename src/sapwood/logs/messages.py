"""The reader of any JSON Lines or CSV of conversations, whose fields the user can name with --field."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sapwood.core.episode import Ending
from sapwood.core.errors import InputError, suggest
from sapwood.logs.conversations import as_chat, read_chat, tool_names
from sapwood.logs.records import Rollout
from sapwood.logs.values import lookup, single_answer, task_name, to_count, to_finite, to_text

MAX_CSV = 50_000_000  # bytes: it is read whole, into ten times the memory
_ROWS_TO_FIND_A_FIELD = 1000

Record = tuple[str, Mapping[str, Any]]

# Each field, and the names that it is looked for under.
FIELDS = {
    "messages": ("messages", "conversation"),
    "prompt": ("prompt", "input", "question"),
    "completion": ("completion", "response", "output"),
    "reward": ("reward", "score"),
    "success": ("success", "correct"),
    "step": ("step", "global_step"),
    "task": ("task_id", "example_id"),
    "group": ("group", "group_id"),
    "answer": ("answer", "ground_truth"),
    "finish_reason": ("finish_reason",),
    "harness": ("harness",),
}
_ENDINGS: dict[str, Ending] = {"length": "token_cap", "max_tokens": "token_cap", "max_turns": "turn_cap"}


def check_fields(named: Mapping[str, str]) -> None:
    """Refuse a --field that names none of `FIELDS`."""
    for field in named:
        if field not in FIELDS:
            raise InputError(f"--field cannot name {field}. {suggest(field, FIELDS)}")


def holds_conversations(keys: Iterable[str]) -> bool:
    """Return whether a row with these keys has messages or a completion."""
    return not {*FIELDS["messages"], *FIELDS["completion"]}.isdisjoint(keys)


def csv_records(path: Path, named: Mapping[str, str]) -> list[Record]:
    """Read a CSV file as a task file is read, with the named columns spelt as the user typed them."""
    from sapwood.envs.files.rows import plain_name  # these load numpy
    from sapwood.envs.files.tables import read_table

    if path.stat().st_size > MAX_CSV:
        raise InputError(f"{path} has over {MAX_CSV:,} bytes. Save it as JSON Lines, which are streamed.")
    as_typed = {plain_name(name): name for name in named.values()}
    known = {*as_typed, *(name for names in FIELDS.values() for name in names)}
    records: list[Record] = []
    for row in read_table(path, lambda name: plain_name(name) in known):
        # A header's case and spacing do not matter.
        cells = {plain_name(name): cell for name, cell in row.values.items() if cell}
        values = {as_typed.get(name, name): cell for name, cell in cells.items()}
        records.append((f"{path.name}:{row.place}", values))
    return records


def read_messages(rows: Iterable[Record], named: Mapping[str, str], notes: Counter[str]) -> Iterator[Rollout]:
    """Yield a rollout for each row. A name from --field that the first rows lack is an error."""
    names_of = {field: (named[field],) if field in named else usual for field, usual in FIELDS.items()}
    missing = set(named.values())
    keys_seen: set[str] = set()
    for count, (place, row) in enumerate(rows, 1):
        if missing:
            missing = {name for name in missing if lookup(row, name) is None}
            keys_seen.update(row)
            if missing and count == _ROWS_TO_FIND_A_FIELD:
                break
        fields = {field: _first_value(row, names) for field, names in names_of.items()}
        if fields["messages"] is None and fields["completion"] is None:
            notes["Rows without messages or a completion, which were left out"] += 1
            continue
        if fields["reward"] is not None and to_finite(fields["reward"]) is None:
            notes["Rewards that are no finite number, and count as unscored"] += 1
        yield _rollout(place, fields, tool_names(row.get("tools")))
    if missing:
        name = min(missing)
        hint = suggest(name, keys_seen)
        raise InputError(f"--field names {name}, which the first rows do not have. {hint}")


def _first_value(row: Mapping[str, Any], names: Iterable[str]) -> Any:
    for name in names:
        value = lookup(row, name) if "." in name else row.get(name)
        if value is not None:
            return value
    return None


def _rollout(place: str, fields: Mapping[str, Any], tools: set[str]) -> Rollout:
    prompt_messages = [] if fields["messages"] else as_chat(fields["prompt"], "user")
    later_messages = as_chat(fields["messages"] or fields["completion"], "assistant")
    prompt, moves = read_chat([*prompt_messages, *later_messages], tools, len(prompt_messages))
    success = to_finite(fields["success"])
    finish_reason = to_text(fields["finish_reason"]).strip().lower()
    answer = single_answer(fields["answer"])
    return Rollout(
        place=place,
        task=to_text(fields["task"]) or task_name(prompt, answer),
        prompt=prompt,
        moves=moves,
        step=to_count(fields["step"]),
        group=to_text(fields["group"]),
        reward=success if fields["reward"] is None else to_finite(fields["reward"]),
        success=None if success is None else max(0.0, min(1.0, success)),
        ending=_ENDINGS.get(finish_reason, "done") if finish_reason else None,
        answer=answer,
        harness=to_text(fields["harness"]),
    )
