"""Each command imports what it needs, so that the doctor does not wait for the trainer's imports."""

import io
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from sapwood.cli.outcome import Outcome, run
from sapwood.cli.progress import Progress
from sapwood.cli.text import say
from sapwood.config.files import parse_assignment
from sapwood.core.errors import InputError
from sapwood.core.redaction import redact_streams

app = typer.Typer(
    help="Train LLM agents with reinforcement learning, and find out why a run fails.",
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
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the run's last checkpoint.")]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")
]
Also = Annotated[
    list[Path] | None, typer.Option("--with", metavar="PATH", help="More of the same run, such as its dumps.")
]
Fields = Annotated[
    list[str] | None,
    typer.Option(
        "--field",
        metavar="FIELD=NAME",
        help="What a log of conversations calls a field, as in reward=points.",
    ),
]


@app.command("train")
def train_command(
    recipe: RecipeName,
    out: Out = None,
    assignments: Assignments = None,
    resume: Resume = False,
    dry: Annotated[
        bool, typer.Option("--dry-run", help="Check and print the recipe, and estimate its memory.")
    ] = False,
    healing: Annotated[
        bool, typer.Option("--heal", help="At a fault, go back, and go on with a fix that passes the gate.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model by a recipe."""
    from sapwood.cli.show_training import show_dry_run, show_summary
    from sapwood.train import dry_run, estimate_memory, train

    def work(progress: Progress) -> Outcome:
        overrides = _overrides(assignments)
        if dry:
            settings, memory = (
                dry_run(recipe, overrides=overrides),
                estimate_memory(recipe, overrides=overrides),
            )
            return Outcome(
                settings | {"memory": memory and asdict(memory)}, lambda: show_dry_run(settings, memory)
            )
        if healing:
            from sapwood.cli.show_evolution import show_healing
            from sapwood.evolve import heal

            result = heal(recipe, overrides=overrides, out=out, resume=resume, on_step=progress.step)
            data, is_ill = asdict(result), any(one.severity == "critical" for one in result.findings)
            return Outcome(data.pop("summary") | {"heal": data}, lambda: show_healing(result), int(is_ill))
        summary = train(recipe, overrides=overrides, out=out, resume=resume, on_step=progress.step)
        return Outcome(asdict(summary), lambda: show_summary(summary))

    run(work, as_json, if_interrupted="Run the same command with --resume to go on.")


@app.command("evolve")
def evolve_command(
    recipe: RecipeName,
    out: Out = None,
    assignments: Assignments = None,
    resume: Resume = False,
    as_json: AsJson = False,
) -> None:
    """Search for layers, settings and harnesses that pass the gate, and train with them."""
    from sapwood.cli.show_evolution import show_evolution
    from sapwood.evolve import evolve

    def work(progress: Progress) -> Outcome:
        result = evolve(
            recipe, overrides=_overrides(assignments), out=out, resume=resume, on_step=progress.step
        )
        return Outcome(asdict(result), lambda: show_evolution(result))

    run(work, as_json, if_interrupted="Run the same command with --resume to go on.")


@app.command("serve")
def serve_command(
    recipe: RecipeName,
    out: Out = None,
    assignments: Assignments = None,
    resume: Resume = False,
    as_json: AsJson = False,
) -> None:
    """Train an agent that you already have, through an OpenAI-compatible endpoint."""
    from sapwood.cli.show_training import show_summary
    from sapwood.serve import serve

    def work(progress: Progress) -> Outcome:
        summary = serve(
            recipe, overrides=_overrides(assignments), out=out, resume=resume, on_step=progress.step
        )
        return Outcome(asdict(summary), lambda: show_summary(summary))

    run(work, as_json, if_interrupted="Run the same command with --resume to go on.")


@app.command("eval")
def eval_command(
    recipe: RecipeName, out: Out = None, assignments: Assignments = None, as_json: AsJson = False
) -> None:
    """Measure a model on held-out tasks, or compare it with the one in eval.against."""
    from sapwood.cli.show_evaluation import show_evaluation
    from sapwood.train import evaluate

    def work(_: Progress) -> Outcome:
        report = evaluate(recipe, overrides=_overrides(assignments), out=out)
        return Outcome(asdict(report), lambda: show_evaluation(report))

    run(work, as_json)


@app.command("check")
def check_command(recipe: RecipeName, assignments: Assignments = None, as_json: AsJson = False) -> None:
    """Find out whether a task is sound, before training on it. It needs no model."""
    from sapwood.cli.show_check import show_check
    from sapwood.train import check

    def work(_: Progress) -> Outcome:
        report = check(recipe, overrides=_overrides(assignments))
        return Outcome(asdict(report), lambda: show_check(report), code=0 if report.ok else 1)

    run(work, as_json)


@app.command("doctor")
def doctor_command(
    path: Annotated[
        Path, typer.Argument(help="A run's folder, or another framework's log: a file or a folder.")
    ],
    also: Also = None,
    fields: Fields = None,
    confirming: Annotated[
        bool, typer.Option("--confirm", help="Train with and without each leading fix.")
    ] = False,
    tries: Annotated[
        list[str] | None, typer.Option("--try", metavar="KEY=VALUE", help="A fix of your own to confirm.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="How long each confirming run is.")] = None,
    seeds: Annotated[int | None, typer.Option(min=2, help="The most confirming runs for each fix.")] = None,
    assignments: Assignments = None,
    dry: Annotated[bool, typer.Option("--dry-run", help="Only say what confirming would cost.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say why a run fails, and what to change."""
    from sapwood.cli.show_diagnosis import show_confirmation, show_diagnosis
    from sapwood.doctor import diagnose

    def work(_: Progress) -> Outcome:
        if not confirming:
            if tries or steps or seeds or assignments or dry:
                raise InputError("--try, --steps, --seeds, --set and --dry-run go with --confirm. Add it.")
            diagnosis = diagnose(path, also=also or (), fields=_fields(fields))
            return Outcome(asdict(diagnosis), lambda: show_diagnosis(diagnosis), int(not diagnosis.ok))
        if also or fields:
            raise InputError("--confirm is for a Sapwood run, which needs neither --with nor --field.")
        from sapwood.evolve import confirm

        fixes = {text: _overrides([text]) for text in tries or ()}
        result = confirm(
            path, fixes=fixes, overrides=_overrides(assignments), steps=steps, seeds=seeds, dry_run=dry
        )
        data = asdict(result)
        data = data.pop("diagnosis") | {"confirmation": data}
        return Outcome(data, lambda: show_confirmation(result), int(not result.diagnosis.ok))

    run(work, as_json)


@app.command("view")
def view_command(
    paths: Annotated[list[Path], typer.Argument(help="Runs or logs, to be shown together.")],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write. Default: NAME.html here.")
    ] = None,
    also: Also = None,
    fields: Fields = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML file with a run's findings, curves and episodes. It works offline."""
    from sapwood.report import view

    def work(_: Progress) -> Outcome:
        page = view(*paths, html=html, also=also or (), fields=_fields(fields))
        return Outcome({"html": str(page)}, lambda: say(str(page)))

    run(work, as_json)


@app.command("forge")
def forge_command(
    repo: Annotated[Path, typer.Argument(help="A folder of Python code. It is only read.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the tasks.")],
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Make coding tasks with hidden tests from a repository. It needs no model."""
    from sapwood.cli.show_forging import show_forging
    from sapwood.forge import forge

    def work(_: Progress) -> Outcome:
        report = forge(repo, out, overrides=_overrides(assignments))
        return Outcome(asdict(report), lambda: show_forging(report), code=0 if report.tasks else 1)

    run(work, as_json, if_interrupted="Nothing was written.")


@app.command("list")
def list_command(as_json: AsJson = False) -> None:
    """List the recipes with their needs, and the algorithms and environments."""
    from sapwood.cli.show_list import show_list
    from sapwood.config.listings import listings
    from sapwood.config.registry import preset_names
    from sapwood.envs.catalog import env_names

    def work(_: Progress) -> Outcome:
        recipes, algorithms, envs = listings(), preset_names(), env_names()
        data = {"recipes": list(map(asdict, recipes)), "algorithms": algorithms, "envs": envs}
        return Outcome(data, lambda: show_list(recipes, algorithms, envs))

    run(work, as_json)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a character that a model wrote
        sys.stdout.reconfigure(errors="backslashreplace")
    redact_streams()
    app(prog_name="sapwood")


def _fields(assignments: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in assignments or ()]
    if not all(name for _, _, name in pairs):
        raise InputError("--field takes FIELD=NAME, as in --field reward=points.")
    return {field: name for field, _, name in pairs}


def _overrides(assignments: list[str] | None) -> dict[str, Any]:
    return dict(map(parse_assignment, assignments or ()))
