import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
import yaml

from sapwood.cli.display import Display, printable, show_summary
from sapwood.core.errors import InputError, SapwoodError
from sapwood.envs.catalog import BUILTIN
from sapwood.recipes.files import builtin_names, parse_assignment
from sapwood.recipes.settings import AlgorithmSettings
from sapwood.train import check_recipe, train

app = typer.Typer(
    help="Train LLM agents with reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")
]


@app.command("train")
def train_command(
    recipe: Annotated[str, typer.Argument(help="A built-in name, or a TOML or YAML file.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. Default: runs/RECIPE.")
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key. May be repeated.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the run's last checkpoint.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and print the recipe; load no model.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model by a recipe."""
    with _command(as_json) as emit, Display() as display:
        overrides = dict(map(parse_assignment, assignments or ()))
        if dry_run:
            settings = check_recipe(recipe, overrides=overrides)
            emit(settings, lambda: print(yaml.safe_dump(settings, sort_keys=False), end=""))
        else:
            summary = train(recipe, overrides=overrides, out=out, resume=resume, on_step=display.step)
            emit(asdict(summary), lambda: show_summary(summary))


@app.command("list")
def list_command(as_json: AsJson = False) -> None:
    """List the built-in recipes, algorithms and environments."""
    recipes = [{"name": name, "command": "train"} for name in builtin_names()]
    algorithms = get_args(AlgorithmSettings.model_fields["name"].annotation)
    names = {"recipes": builtin_names(), "algorithms": list(algorithms), "envs": list(BUILTIN)}
    text = "\n".join(f"{kind}: {', '.join(listed)}" for kind, listed in names.items())
    with _command(as_json) as emit:
        emit(names | {"recipes": recipes}, lambda: print(text))


def main() -> None:
    app(prog_name="sapwood")


@contextlib.contextmanager
def _command(as_json: bool) -> Iterator[Callable[[Any, Callable[[], None]], None]]:
    """Yields a function that takes the result, as data and as a way to show it. Errors become exit codes."""
    results: list[tuple[Any, Callable[[], None]]] = []
    code = 0
    try:
        with _stdout_to_stderr() if as_json else contextlib.nullcontext():
            yield lambda data, show: results.append((data, show))
    except SapwoodError as error:
        code, problem = 2 if isinstance(error, InputError) else 1, {"error": str(error), "part": error.part}
    except KeyboardInterrupt:
        code, problem = 130, {"error": "Interrupted. Run the same command with --resume to go on."}
    if code:
        print(printable(problem["error"]), file=sys.stderr)
        results = [(problem, lambda: None)]
    for data, show in results:
        print(json.dumps(data)) if as_json else show()
    raise typer.Exit(code)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Also at the level of file descriptors: an environment may print, or start programs that do."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
