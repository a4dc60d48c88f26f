"""Reads recipe files and `KEY=VALUE` flags into plain values."""

import io
import json
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from sapwood.core.errors import InputError, suggest
from sapwood.core.text import open_text

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # YAML aliases can make a small file enormous
MAX_DEPTH = 20
_BUILTIN = resources.files("sapwood.config") / "builtin"


def builtin_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".toml") for file in _BUILTIN.iterdir() if file.name.endswith(".toml")
    )


def read_recipe(source: str | Path) -> dict[str, Any]:
    """The values in a built-in recipe or a TOML or YAML file."""
    if source in builtin_names():
        return tomllib.loads((_BUILTIN / f"{source}.toml").read_text(encoding="utf-8"))
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml"):
        raise InputError(
            f"{source} is not a built-in recipe or a .toml or .yaml file. "
            f"{suggest(str(source), builtin_names())}"
        )
    text = _read_text(path)
    try:
        # From a stream, PyYAML does not quote the faulty line, which may hold a secret.
        values = tomllib.loads(text) if suffix == ".toml" else yaml.load(io.StringIO(text), _UniqueKeyLoader)
    except (ValueError, yaml.YAMLError) as error:
        problem = " ".join(str(error).replace('in "<file>", ', "at ").split())
        raise InputError(f"{path} is not valid {suffix[1:].upper()}: {problem}. Fix that line.") from None
    except RecursionError:
        raise _too_large(path) from None
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings. A recipe needs at least model.name and env.name.")
    _check_size(values, path)
    return values


def parse_assignment(flag: str) -> tuple[str, Any]:
    """The key and value of `KEY=VALUE`. A value that is not JSON is text."""
    key, equals, text = map(str.strip, flag.partition("="))
    if not equals or not key:
        raise InputError(f"--set {flag} is not KEY=VALUE. Write it like --set steps=20.")
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        value = text
    except RecursionError:
        raise _too_large(f"--set {key}") from None
    _check_size(value, f"--set {key}")
    return key, value


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise _too_large(path)
    try:
        return open_text(io.BytesIO(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 at line {line}. Save it as UTF-8.") from None


def _check_size(values: Any, source: object) -> None:
    """Refuses too many values or levels. It does not recurse, as YAML aliases can form a cycle."""
    pending = [(values, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            break
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            pending += [(child, depth + 1) for child in children]
    raise _too_large(source)


def _too_large(source: object) -> InputError:
    return InputError(
        f"{source} is too large: a recipe may have {MAX_BYTES:,} bytes, {MAX_VALUES:,} values and "
        f"{MAX_DEPTH} levels. Keep data in a file of its own."
    )


class _UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, where PyYAML would silently keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"{key.value} is set twice (line {key.start_mark.line + 1})")
                seen.add(key.value)
        return super().construct_mapping(node, deep)
