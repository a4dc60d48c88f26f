import io
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from sapwood.cli.outcome import Outcome, run
from sapwood.cli.progress import Progress
from sapwood.cli.show_check import show_check
from sapwood.cli.show_evaluation import show_evaluation
from sapwood.cli.show_training import show_summary
from sapwood.envs.catalog import BUILTIN
from sapwood.recipes.algorithms import PRESETS
from sapwood.recipes.files import builtin_names, parse_assignment
from sapwood.train import check, dry_run, evaluate, train

app = typer.Typer(
    help="Train LLM agents with reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

RecipeName = Annotated[str, typer.Argument(help="A built-in name, or a TOML or YAML file.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where to write. Default: a new folder in runs/.")
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key. May be repeated.")
]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")
]


@app.command("train")
def train_command(
    recipe: RecipeName,
    out: Out = None,
    assignments: Assignments = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the run's last checkpoint.")] = False,
    dry: Annotated[
        bool, typer.Option("--dry-run", help="Check and print the recipe; load no model.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model by a recipe."""

    def work(progress: Progress) -> Outcome:
        overrides = _overrides(assignments)
        if dry:
            settings = dry_run(recipe, overrides=overrides)
            return Outcome(settings, lambda: print(yaml.safe_dump(settings, sort_keys=False), end=""))
        summary = train(recipe, overrides=overrides, out=out, resume=resume, on_step=progress.step)
        return Outcome(asdict(summary), lambda: show_summary(summary))

    run(work, as_json, if_interrupted="Run the same command with --resume to go on.")


@app.command("eval")
def eval_command(
    recipe: RecipeName, out: Out = None, assignments: Assignments = None, as_json: AsJson = False
) -> None:
    """Measure a model on held-out tasks, or compare it with the one in eval.against."""

    def work(_: Progress) -> Outcome:
        report = evaluate(recipe, overrides=_overrides(assignments), out=out)
        return Outcome(asdict(report), lambda: show_evaluation(report))

    run(work, as_json)


@app.command("check")
def check_command(recipe: RecipeName, assignments: Assignments = None, as_json: AsJson = False) -> None:
    """Find out whether a task is sound, before training on it. It needs no model."""

    def work(_: Progress) -> Outcome:
        report = check(recipe, overrides=_overrides(assignments))
        return Outcome(asdict(report), lambda: show_check(report), code=0 if report.ok else 1)

    run(work, as_json)


@app.command("list")
def list_command(as_json: AsJson = False) -> None:
    """List the built-in recipes, algorithms and environments."""
    recipes = [{"name": name, "command": "train"} for name in builtin_names()]
    names = {"recipes": builtin_names(), "algorithms": list(PRESETS), "envs": list(BUILTIN)}
    text = "\n".join(f"{kind}: {', '.join(listed)}" for kind, listed in names.items())
    run(lambda _: Outcome(names | {"recipes": recipes}, lambda: print(text)), as_json)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a character that a model wrote
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="sapwood")


def _overrides(assignments: list[str] | None) -> dict[str, Any]:
    return dict(map(parse_assignment, assignments or ()))
