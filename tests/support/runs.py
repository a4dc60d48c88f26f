import json
import subprocess
import sys

from typer.testing import CliRunner

from sapwood.cli.app import app
from sapwood.runs.folder import RunFolder

SAPWOOD = [sys.executable, "-m", "sapwood"]


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def history_of(folder):
    """What must be the same in two runs that did the same."""
    return [
        (line["step"], line["reward/mean"], line["tokens/tree"], line["lr"]) for line in metrics_of(folder)
    ]


def episodes_of(folder):
    return {step: RunFolder(folder).episodes(step) for step in RunFolder(folder).step_episodes()}


def all_episodes(folder):
    return [episode for step in episodes_of(folder).values() for episode in step]


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sapwood(*arguments, **options):
    return subprocess.run([*SAPWOOD, *map(str, arguments)], capture_output=True, text=True, **options)


def sapwood_here(*arguments):
    """In this process, which spares importing torch again."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def at_step(step, action):
    return lambda report: action() if report.step == step else None


def largest_gap(folder, after=0):
    """Between sampler and learner. It fails if none was measured."""
    return max(gap for line in metrics_of(folder)[after:] if (gap := line["logprob_gap/max"]) is not None)
