"""The commands and their flags.

Each command imports what it needs, so that the doctor does not wait for the trainer's imports.
"""

import io
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from sapwood.cli.agent import chat_command, export_command, prompt_command
from sapwood.cli.command import CommandResult, exit_code, run_command
from sapwood.cli.init import init_command
from sapwood.cli.options import AsJson, Assignments, Out, RecipeName, Resume, overrides_of
from sapwood.cli.output import echo
from sapwood.cli.progress import ProgressDisplay
from sapwood.cli.sweep import sweep_command
from sapwood.core.errors import InputError
from sapwood.core.redaction import redact_streams

app = typer.Typer(
    help="Train LLM agents with reinforcement learning, and find out why a run fails.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Also = Annotated[
    list[Path] | None,
    typer.Option(
        "--with",
        metavar="PATH",
        help="More files of the same run, such as its rollout dumps. May be repeated.",
    ),
]
Fields = Annotated[
    list[str] | None,
    typer.Option(
        "--field",
        metavar="FIELD=NAME",
        help="What the log calls a field, as in reward=points. May be repeated.",
    ),
]

_HOW_TO_RESUME = "Run the same command with --resume to go on."


app.command("init")(init_command)


@app.command("train")
def train_command(
    recipe: RecipeName,
    out: Out = None,
    assignments: Assignments = None,
    resume: Resume = False,
    dry: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Check the recipe and the environment without loading a model, "
            "and print every setting and an estimate of memory.",
        ),
    ] = False,
    healing: Annotated[
        bool,
        typer.Option("--heal", help="At a fault, roll back and continue with a fix that passes the gate."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model by a recipe."""
    from sapwood.cli.show_training import show_summary
    from sapwood.train import train

    def work(progress: ProgressDisplay) -> CommandResult:
        overrides = overrides_of(assignments)
        if dry:
            return _dry_run(recipe, overrides)
        if healing:
            return _heal(recipe, overrides, out, resume, progress)
        summary = train(recipe, overrides=overrides, out=out, resume=resume, on_step=progress.step)
        return CommandResult(asdict(summary), lambda: show_summary(summary))

    run_command(work, as_json, if_interrupted=_HOW_TO_RESUME)


def _dry_run(recipe: str, overrides: dict[str, Any]) -> CommandResult:
    from sapwood.cli.show_training import show_dry_run
    from sapwood.train import dry_run, estimate_memory

    settings = dry_run(recipe, overrides=overrides)
    memory = estimate_memory(recipe, overrides=overrides)
    data = {**settings, "memory": asdict(memory) if memory else None}
    return CommandResult(data, lambda: show_dry_run(settings, memory))


def _heal(
    recipe: str, overrides: dict[str, Any], out: Path | None, resume: bool, progress: ProgressDisplay
) -> CommandResult:
    from sapwood.cli.show_evolution import show_healing
    from sapwood.evolve import heal

    result = heal(recipe, overrides=overrides, out=out, resume=resume, on_step=progress.step)
    # The JSON has the keys of a plain run, and one more.
    details = asdict(result)
    data = details.pop("summary")
    data["heal"] = details
    ok = all(finding.severity != "critical" for finding in result.findings)
    return CommandResult(data, lambda: show_healing(result), exit_code(ok=ok))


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

    def work(progress: ProgressDisplay) -> CommandResult:
        result = evolve(
            recipe, overrides=overrides_of(assignments), out=out, resume=resume, on_step=progress.step
        )
        return CommandResult(asdict(result), lambda: show_evolution(result))

    run_command(work, as_json, if_interrupted=_HOW_TO_RESUME)


@app.command("serve")
def serve_command(
    recipe: RecipeName,
    out: Out = None,
    assignments: Assignments = None,
    resume: Resume = False,
    as_json: AsJson = False,
) -> None:
    """Train an agent that you already have, through OpenAI's or Anthropic's API."""
    from sapwood.cli.show_training import show_summary
    from sapwood.serve import serve

    def work(progress: ProgressDisplay) -> CommandResult:
        summary = serve(
            recipe, overrides=overrides_of(assignments), out=out, resume=resume, on_step=progress.step
        )
        return CommandResult(asdict(summary), lambda: show_summary(summary))

    run_command(work, as_json, if_interrupted=_HOW_TO_RESUME)


@app.command("eval")
def eval_command(
    recipe: RecipeName, out: Out = None, assignments: Assignments = None, as_json: AsJson = False
) -> None:
    """Measure a model on held-out tasks, or compare it with the one in eval.against."""
    from sapwood.cli.show_evaluation import show_evaluation
    from sapwood.train import evaluate

    def work(_: ProgressDisplay) -> CommandResult:
        report = evaluate(recipe, overrides=overrides_of(assignments), out=out)
        return CommandResult(asdict(report), lambda: show_evaluation(report))

    run_command(work, as_json)


@app.command("check")
def check_command(recipe: RecipeName, assignments: Assignments = None, as_json: AsJson = False) -> None:
    """Find out whether a task is sound, before training on it. It needs no model."""
    from sapwood.cli.show_check import show_check
    from sapwood.train import check

    def work(_: ProgressDisplay) -> CommandResult:
        report = check(recipe, overrides=overrides_of(assignments))
        return CommandResult(asdict(report), lambda: show_check(report), exit_code(ok=report.ok))

    run_command(work, as_json)


app.command("prompt")(prompt_command)
app.command("chat")(chat_command)
app.command("export")(export_command)
app.command("sweep")(sweep_command)


@app.command("doctor")
def doctor_command(
    path: Annotated[
        Path, typer.Argument(help="A run's folder, or another framework's log: a file or a folder.")
    ],
    also: Also = None,
    fields: Fields = None,
    confirming: Annotated[
        bool,
        typer.Option(
            "--confirm",
            help="Train with and without each leading fix. "
            "--try, --steps, --seeds, --set and --dry-run need it.",
        ),
    ] = False,
    tries: Annotated[
        list[str] | None,
        typer.Option("--try", metavar="KEY=VALUE", help="A fix of your own to confirm. May be repeated."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="How long each confirming run trains. By default it is as long as the run did from that "
            "checkpoint, up to 24 steps, but at least 8 from the onset.",
        ),
    ] = None,
    seeds: Annotated[
        int | None,
        typer.Option(
            min=2, metavar="N", help="The most pairs of runs for each fix: 6 by default, and at least 2."
        ),
    ] = None,
    assignments: Assignments = None,
    dry: Annotated[bool, typer.Option("--dry-run", help="Only say what confirming would cost.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say why a run fails, and what to change."""
    from sapwood.cli.show_diagnosis import show_confirmation, show_diagnosis
    from sapwood.doctor import diagnose

    def only_diagnose(_: ProgressDisplay) -> CommandResult:
        if tries or steps or seeds or assignments or dry:
            raise InputError("--try, --steps, --seeds, --set and --dry-run go with --confirm. Add it.")
        diagnosis = diagnose(path, also=also or (), fields=_fields(fields))
        return CommandResult(asdict(diagnosis), lambda: show_diagnosis(diagnosis), exit_code(ok=diagnosis.ok))

    def diagnose_and_confirm(_: ProgressDisplay) -> CommandResult:
        if also or fields:
            raise InputError("--confirm is for a Sapwood run, which needs neither --with nor --field.")
        from sapwood.evolve import confirm

        fixes = {text: overrides_of([text]) for text in tries or ()}
        result = confirm(
            path, fixes=fixes, overrides=overrides_of(assignments), steps=steps, seeds=seeds, dry_run=dry
        )
        # The JSON has the keys of a plain diagnosis, and one more.
        details = asdict(result)
        data = details.pop("diagnosis")
        data["confirmation"] = details
        return CommandResult(data, lambda: show_confirmation(result), exit_code(ok=result.diagnosis.ok))

    run_command(diagnose_and_confirm if confirming else only_diagnose, as_json)


@app.command("view")
def view_command(
    paths: Annotated[list[Path], typer.Argument(help="Runs or logs, to be shown together.")],
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Where to write the report. By default it is NAME.html in the current folder. "
            "Only an earlier report is replaced.",
        ),
    ] = None,
    also: Also = None,
    fields: Fields = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML file with a run's findings, curves and episodes. It works offline."""
    from sapwood.report import view

    def work(_: ProgressDisplay) -> CommandResult:
        page = view(*paths, html=html, also=also or (), fields=_fields(fields))
        return CommandResult({"html": str(page)}, lambda: echo(str(page)))

    run_command(work, as_json)


@app.command("forge")
def forge_command(
    repo: Annotated[Path, typer.Argument(help="A folder of Python code. It is only read.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the tasks.")],
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Make coding tasks with hidden tests from a repository. It needs no model."""
    from sapwood.cli.show_forge import show_forge
    from sapwood.forge import forge

    def work(_: ProgressDisplay) -> CommandResult:
        report = forge(repo, out, overrides=overrides_of(assignments))
        return CommandResult(asdict(report), lambda: show_forge(report), exit_code(ok=report.tasks > 0))

    run_command(work, as_json, if_interrupted="Nothing was written.")


@app.command("list")
def list_command(as_json: AsJson = False) -> None:
    """List the recipes with their needs, and the algorithms and environments."""
    from sapwood.cli.show_list import show_list
    from sapwood.config.listings import listings
    from sapwood.config.registry import preset_names
    from sapwood.envs.catalog import env_names

    def work(_: ProgressDisplay) -> CommandResult:
        recipes = listings()
        algorithms = preset_names()
        envs = env_names()
        data = {"recipes": list(map(asdict, recipes)), "algorithms": algorithms, "envs": envs}
        return CommandResult(data, lambda: show_list(recipes, algorithms, envs))

    run_command(work, as_json)


def main() -> None:
    """Run the command `sapwood`."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a character that a model wrote
        sys.stdout.reconfigure(errors="backslashreplace")
    redact_streams()
    app(prog_name="sapwood")


def _fields(assignments: list[str] | None) -> dict[str, str]:
    names = {}
    for assignment in assignments or ():
        field, _, name = assignment.partition("=")
        if not name:
            raise InputError("--field takes FIELD=NAME, as in --field reward=points.")
        names[field] = name
    return names
