"""Writes the manual's reference tables from the source. `make docs` runs it.

A page asks for a table with a pair of comments, and everything between the two is replaced:

    <!-- generated keys model.* learner.lr -->
    <!-- /generated -->

The first word names a function in `TABLES`, and the other words are its arguments.
"""

import fnmatch
import importlib
import inspect
import json
import pkgutil
import re
import types
import typing
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from sapwood.cli.app import app
from sapwood.config.algorithm_table import default_table
from sapwood.config.algorithms import AlgorithmSettings
from sapwood.config.layers import Advice
from sapwood.config.listings import listings
from sapwood.config.patches import Patch
from sapwood.config.registry import builtin
from sapwood.config.roles import RoleSettings
from sapwood.config.settings import Recipe
from sapwood.envs.catalog import BUILTIN

DOCS = Path(__file__).parent
BLOCK = re.compile(r"^<!-- generated (.+?) -->\n.*?^<!-- /generated -->$", re.M | re.S)

# Tables that a recipe may have many of, under the prefix that the manual gives their keys.
REPEATED_TABLES = {"roles.NAME": RoleSettings, "layers.N": Advice, "env.patches.N": Patch}
PLAIN_TYPES = {bool: "boolean", int: "integer", float: "number", str: "text"}
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
PIECES = ("plan", "credit", "loss")
# Users only receive the other public classes, so their constructors are not part of the API.
CONSTRUCTED_BY_USERS = set(
    """
    Ask Column Credited Exercise GRPOTrainer Group Needs Preset Proposal Role Sandbox Score Step Task Tool
    ToolCall
    """.split()
)
# A type alias cannot have a docstring.
ALIASES = {
    "FileName": "The type of an option that names a file, whose path is relative to the recipe.",
    "ModelName": "The type of an option that names a model, which may be a folder relative to the recipe.",
    "Script": "The return type of `Team.play`.",
}


def keys_table(*patterns: str) -> str:
    """The recipe keys that match the patterns, in the patterns' order."""
    fields = recipe_fields()
    rows = [
        (f"`{key}`", type_of(fields[key]), default_of(fields[key]), fields[key].description or "")
        for key in matching_keys(patterns)
    ]
    return table(("Key", "Type", "Default", "Meaning"), rows)


def matching_keys(patterns: Iterable[str]) -> list[str]:
    """A `*` matches the keys of one section. A word such as `harness:` is the section of all after it."""
    fields = recipe_fields()
    keys = []
    prefix = ""
    for pattern in patterns:
        if pattern.endswith(":"):
            prefix = pattern.replace(":", ".")
            continue
        full_pattern = prefix + pattern
        matches = [
            key for key in fnmatch.filter(fields, full_pattern) if key.count(".") == full_pattern.count(".")
        ]
        if not matches:
            raise LookupError(f"No recipe key matches {full_pattern}.")
        keys += matches
    return keys


def recipe_fields() -> dict[str, FieldInfo]:
    """Every key of a recipe, by its dotted name."""
    fields = {}
    sections: dict[str, type[BaseModel]] = dict(REPEATED_TABLES)
    for name, field in Recipe.model_fields.items():
        if is_model(field.annotation):
            sections[name] = field.annotation
        else:
            fields[name] = field
    for prefix, section in sections.items():
        fields |= {f"{prefix}.{name}": field for name, field in section.model_fields.items()}
    return fields | {f"algorithm.{name}": field for name, field in algorithm_fields().items()}


def algorithm_fields() -> dict[str, FieldInfo]:
    """The keys of `[algorithm]`: the loop's, and the options of every built-in method."""
    options = {key: declaring.model_fields[key] for key, declaring in builtin().options.items()}
    return AlgorithmSettings.model_fields | options


def type_of(field: FieldInfo) -> str:
    return describe_type(field.annotation, field.metadata)


def describe_type(annotation: Any, constraints: Sequence[Any] = ()) -> str:
    """A type in the words of a TOML or YAML file, with the range of a number."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        inner, *extras = arguments
        constraints = [item for extra in extras if isinstance(extra, FieldInfo) for item in extra.metadata]
        return describe_type(inner, constraints)
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(describe_type(option) for option in arguments if option is not types.NoneType)
    if origin is tuple:
        return "list" if ... in arguments else "pair"
    if origin is dict or is_model(annotation):
        return "table"
    bounds = [
        f"{sign} {getattr(constraint, name)}"
        for name, sign in BOUNDS.items()
        for constraint in constraints
        if hasattr(constraint, name)
    ]
    return f"{PLAIN_TYPES[annotation]} {', '.join(bounds)}".strip()


def default_of(field: FieldInfo) -> str:
    """Empty for a key that is unset by default. Its description then says what that means."""
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return "" if default in (None, "", (), {}) else f"`{as_written(default)}`"


def presets_table() -> str:
    defaults = {key: field.default for key, field in algorithm_fields().items()}
    rows = []
    for name in sorted(builtin().presets):
        settings = default_table(name)
        del settings["name"]
        pieces = [f"`{settings.pop(piece)}`" for piece in PIECES]
        changed = [
            f"`{key}={as_written(value)}`" for key, value in settings.items() if value != defaults[key]
        ]
        rows.append((f"`{name}`", *pieces, ", ".join(changed)))
    return table(("Preset", "Plan", "Advantage estimator", "Loss", "Other settings"), rows)


def recipes_table() -> str:
    """The built-in recipes, each described by the first sentence of its file's opening comment."""
    rows = []
    for listing in listings():
        text = (resources.files("sapwood.config") / "builtin" / f"{listing.name}.toml").read_text("utf-8")
        comment = re.match(r"(#.*\n)+", text)[0].replace("# ", "")
        name = f"`{listing.name}` *" if listing.mechanics_only else f"`{listing.name}`"
        needs = [*(f"the extra `{extra}`" for extra in listing.extras), *listing.programs]
        if listing.gpus:
            needs.append("a GPU" if listing.gpus == 1 else f"{listing.gpus} GPUs")
        rows.append((name, f"`{listing.command}`", first_sentence(comment), ", ".join(needs)))
    return table(("Recipe", "Command", "What it is", "Needs"), rows)


def environments_table() -> str:
    """The built-in environments, each described by the docstring of the module that defines it."""
    rows = []
    for name, path in BUILTIN.items():
        module = inspect.getmodule(pkgutil.resolve_name(path))
        rows.append((f"`{name}`", summary(module)))
    return table(("`env.name`", "What it is"), rows)


def families_table() -> str:
    """The stored result of `python -m benchmarks.models --json`."""
    from benchmarks.models.families import FAMILIES  # loads torch

    stored = json.loads((DOCS.parent / "benchmarks/results/models.json").read_text(encoding="utf-8"))
    words = {True: "Yes", False: "No"}
    rows = [
        (
            f"`{name}`",
            FAMILIES[name][2],
            words[result["tree"]],
            f"{result['gradient_error']:.0e}",
            words[result["tool_calls"]],
            f"{result['speedup']:.1f}",
        )
        for name, result in stored["families"].items()
    ]
    return table(("Family", "What it has", "On the tree", "Gradient's error", "Tool calls", "Speed-up"), rows)


def trl_fields_table() -> str:
    """What becomes of each field of `GRPOConfig`. The refused ones are grouped by their reason."""
    from sapwood.trl import fields  # loads torch

    rows = [("TRL's meaning", sorted(fields.HONOURED))]
    rows.append(("No effect on the result, as they concern speed, memory or logs", sorted(fields.NO_EFFECT)))
    for reason in dict.fromkeys(fields.REFUSED.values()):
        names = [name for name, own in fields.REFUSED.items() if own == reason]
        rows.append((f"Refused: {reason}", names))
    cells = [(meaning, ", ".join(f"`{name}`" for name in names)) for meaning, names in rows]
    return table(("What becomes of it", "Fields"), cells)


def commands_table() -> str:
    rows = []
    for name, command in commands().items():
        arguments = [parameter.name.upper() for parameter in command.params if not is_flag(parameter)]
        flags = [f"`{parameter.opts[0]}`" for parameter in command.params if is_flag(parameter)]
        rows.append((f"`{' '.join([name, *arguments])}`", " ".join(command.help.split()), ", ".join(flags)))
    return table(("Command", "What it does", "Flags"), rows)


def flags_table() -> str:
    """A flag has one row for each meaning, with the commands in which it has that meaning."""
    users: dict[tuple[str, str], list[str]] = {}
    for name, command in commands().items():
        for flag in filter(is_flag, command.params):
            usage = f"{flag.opts[0]} {flag.metavar or ''}".strip()
            users.setdefault((usage, flag.help or ""), []).append(f"`{name}`")
    rows = [(f"`{usage}`", ", ".join(names), text) for (usage, text), names in sorted(users.items())]
    return table(("Flag", "Commands", "Meaning"), rows)


def commands() -> dict[str, Any]:
    return typer.main.get_command(app).commands


def is_flag(parameter: Any) -> bool:
    return parameter.param_type_name == "option"


def api_table(package: str) -> str:
    """The names in a package's `__all__`."""
    module = importlib.import_module(package)
    rows = []
    for name in module.__all__:
        member = getattr(module, name)
        is_called = inspect.isfunction(member) or name in CONSTRUCTED_BY_USERS
        usage = f"{name}({', '.join(parameters_of(member))})" if is_called else name
        rows.append((f"`{usage}`", ALIASES.get(name) or summary(member)))
    return table(("Name", "What it is or does"), rows)


def parameters_of(function: Any) -> Iterator[str]:
    """The public parameters by name, without annotations or defaults."""
    is_after_star = False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.POSITIONAL_ONLY or parameter.name.startswith("_"):
            continue
        if parameter.kind == parameter.VAR_POSITIONAL:
            is_after_star = True
            yield f"*{parameter.name}"
            continue
        if parameter.kind == parameter.VAR_KEYWORD:
            yield f"**{parameter.name}"
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and not is_after_star:
            is_after_star = True
            yield "*"
        yield parameter.name


def summary(member: Any) -> str:
    """The first sentence of the member's own docstring, if it has one."""
    # `inspect.getdoc` would fall back on a base class. A dataclass without a docstring gets its signature.
    if not member.__doc__ or member.__doc__.startswith(f"{member.__name__}("):
        return ""
    return first_sentence(member.__doc__)


def first_sentence(text: str) -> str:
    # A full stop after "Dr", as in Dr. MAS, ends no sentence.
    return re.split(r"(?<=\.)(?<!\bDr\.) ", " ".join(text.split()))[0]


def is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def as_written(value: Any) -> str:
    """A value as `--set` takes it."""
    return value if isinstance(value, str) else json.dumps(value)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for cells in (header, ["---"] * len(header), *rows):
        escaped = [cell.replace("|", r"\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |\n")
    return "".join(lines)


TABLES = {
    "keys": keys_table,
    "presets": presets_table,
    "recipes": recipes_table,
    "environments": environments_table,
    "families": families_table,
    "trl_fields": trl_fields_table,
    "commands": commands_table,
    "flags": flags_table,
    "api": api_table,
}


def with_fresh_tables(page: str) -> str:
    def fresh_block(block: re.Match[str]) -> str:
        kind, *arguments = block[1].split()
        return f"<!-- generated {block[1]} -->\n{TABLES[kind](*arguments)}<!-- /generated -->"

    return BLOCK.sub(fresh_block, page)


def main() -> None:
    for path in sorted(DOCS.glob("*.md")):
        page = path.read_text(encoding="utf-8")
        fresh = with_fresh_tables(page)
        if fresh != page:
            path.write_text(fresh, encoding="utf-8")
            print(f"Updated docs/{path.name}")


if __name__ == "__main__":
    main()
