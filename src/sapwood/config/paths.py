"""Paths in a recipe are made absolute, so that the stored recipe works from anywhere."""

from pathlib import Path
from typing import Any

from sapwood.config.settings import TINY

_FILE_KEYS = ("tasks", "test_tasks", "splits", "database", "corpus")
_CODE_KEYS = ("name", "verifier", "degrade")


def anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Only what exists under `folder` is taken for a path."""
    _anchor_model(values, "model", folder)
    _anchor_env(values, "env", folder)
    _anchor_harness(_table(values, "harness"), folder)
    for role in _tables(values, "roles"):
        _anchor_model(role, "model", folder)
        _anchor_harness(_table(role, "harness"), folder)
    _anchor_file(_table(values, "sampler"), "folder", folder)

    evaluation = _table(values, "eval")
    _anchor_model(evaluation, "against", folder)
    _anchor_env(evaluation, "ood", folder)
    for harness in _tables(evaluation, "harnesses"):
        _anchor_harness(harness, folder)

    evolve, bench = _table(values, "evolve"), _table(values, "bench")
    _anchor_code(evolve, "proposer", folder)
    _anchor_model(evolve, "model", folder)
    _anchor_file(evolve, "lessons", folder)
    _anchor_code(bench, "evolver", folder)
    _anchor_harness(_table(bench, "reference"), folder)

    for stage in [values, *_tables(values, "stages")]:
        _anchor_method(stage, folder)


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    """Empty if it is anything else: the values have yet to be checked."""
    return table if isinstance(table := parent.get(key), dict) else {}


def _tables(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Those in a list, or under their names."""
    listed = parent[key] if isinstance(parent.get(key), list) else _table(parent, key).values()
    return [table for table in listed if isinstance(table, dict)]


def _anchor_harness(harness: dict[str, Any], folder: Path) -> None:
    for name in ("function", "approver"):
        _anchor_code(harness, name, folder)
    for guard in _tables(harness, "guards"):
        _anchor_code(guard, "function", folder)


def _anchor_method(stage: dict[str, Any], folder: Path) -> None:
    algorithm, reward = _table(stage, "algorithm"), _table(stage, "reward")
    for name in ("plan", "credit", "loss", "auxiliary"):
        _anchor_code(algorithm, name, folder)
    _anchor_file(algorithm, "demonstrations", folder)
    _anchor_model(algorithm, "embedder", folder)
    for name in ("process", "turn_weights"):
        _anchor_code(reward, name, folder)
    _anchor_model(reward, "judge", folder)


def _anchor_model(table: dict[str, Any], key: str, folder: Path) -> None:
    if isinstance(model := table.get(key), dict) and not model.get("url"):
        _anchor_model(model, "name", folder)
    elif isinstance(model, str) and model != TINY and (path := _existing(folder, f"{model}/config.json")):
        table[key] = str(path.parent)


def _anchor_env(table: dict[str, Any], key: str, folder: Path) -> None:
    if not isinstance(env := table.get(key), dict):
        _anchor_code(table, key, folder)
        return
    for name in _CODE_KEYS:
        _anchor_code(env, name, folder)
    for name in _FILE_KEYS:
        _anchor_file(env, name, folder)
        _anchor_code(env, name, folder)  # FILE.xlsx:SHEET has the form of FILE.py:NAME
    for name in ("judge", "user"):
        _anchor_model(env, name, folder)
    for label in _table(env, "mix"):
        _anchor_env(env["mix"], label, folder)


def _anchor_file(table: dict[str, Any], key: str, folder: Path) -> None:
    if isinstance(table.get(key), str) and table[key] and (path := _existing(folder, table[key])):
        table[key] = str(path)


def _anchor_code(table: dict[str, Any], key: str, folder: Path) -> None:
    if isinstance(table.get(key), str):
        file, colon, name = table[key].rpartition(":")
        if colon and file and (path := _existing(folder, file)) and path.is_file():  # else perhaps a package
            table[key] = f"{path}:{name}"


def _existing(folder: Path, name: str) -> Path | None:
    try:
        path = (folder / Path(name).expanduser()).absolute()
        # The file's own name stays, even if it is a link: its suffix tells the format.
        return path.parent.resolve() / path.name if path.exists() else None
    except (OSError, RuntimeError, ValueError):
        return None
