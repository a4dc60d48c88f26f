"""The output: a recipe, and tasks in the layout that the terminal environment reads."""

import contextlib
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from sapwood.core.errors import InputError, RunError
from sapwood.core.task import Split
from sapwood.envs.files.workspaces import MANIFEST, SHARED, LineEdit, TaskManifest, apply_edits, files_digest
from sapwood.forge.drafting import Draft
from sapwood.forge.exam import Exam
from sapwood.forge.lab import guest_source
from sapwood.forge.settings import ForgeSettings
from sapwood.forge.units import Unit
from sapwood.runs.atomic import PARTIAL, remove

RECIPE, REPORT, TASKS, CHECK = "recipe.toml", "report.json", "tasks", "checks/behaviour.py"
_RECIPE = """# Tasks made by `sapwood forge`. Name a model that can write code.
format = 1

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"

[env]
name = "terminal"
tasks = "{tasks}"
{sandbox}
[harness]
max_turns = {max_turns}
max_turn_tokens = 1024

[algorithm]
divide_by_std = false
"""


@contextlib.contextmanager
def claimed(out: Path, sources: Sequence[Path]) -> Iterator[Path]:
    """Yields a folder to fill. What it holds appears in `out` at the end, or never."""
    scratch = out / PARTIAL
    try:
        for source in sources:
            if out.resolve().is_relative_to(source.resolve()):
                raise InputError(f"{out} lies in {source}, which forge never changes. Choose another --out.")
        if scratch.exists():  # which `ls` does not show
            raise InputError(f"Another forging is filling {scratch}, or was killed. Wait, or delete it.")
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} is not an empty folder. Choose another --out, or delete it.")
        new = [folder for folder in (out, *out.parents) if not folder.exists()]
        scratch.mkdir(parents=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot make {out}: {error}. Choose another --out.") from None
    try:
        yield scratch
        for path in sorted(scratch.iterdir(), reverse=True):  # the recipe comes last
            path.rename(out / path.name)
    except OSError as error:
        raise RunError(f"Could not write {out}: {error}. Make room, and run it again.") from error
    finally:
        remove(scratch)
        with contextlib.suppress(OSError):
            for folder in new:
                folder.rmdir()


def write_recipe(folder: Path, settings: ForgeSettings) -> None:
    changes = settings.sandbox.model_dump(exclude_defaults=True)
    sandbox = "".join(f"sandbox.{key} = {json.dumps(value)}\n" for key, value in changes.items())
    _write(folder / RECIPE, _RECIPE.format(tasks=TASKS, sandbox=sandbox, max_turns=settings.max_turns))


def write_tasks(
    folder: Path, files: Mapping[str, bytes], drafts: Sequence[Draft], splits: Mapping[str, Split]
) -> None:
    remove(folder)
    held_out = [edit for draft in drafts if splits[draft.unit.id] != "train" for edit in draft.unit.stub]
    shared = apply_edits(files, held_out)
    for name, data in shared.items():
        _write(folder / SHARED / name, data)
    digest = files_digest(shared)
    for draft in drafts:
        unit, home = draft.unit, folder / draft.unit.id
        own = [edit for edit in unit.stub if edit not in held_out]
        edits = tuple(_moved(edit, held_out) for edit in own)
        manifest = TaskManifest(format=1, split=splits[unit.id], shared=digest, edits=edits, sealed=True)
        _write(home / MANIFEST, json.dumps(asdict(manifest), indent=1) + "\n")
        _write(home / "instruction.md", draft.statement)
        _write(home / CHECK, _check(draft.exam))
        _write(home / "solution.sh", _solution(unit, [*held_out, *own]))


def _moved(edit: LineEdit, made: Sequence[LineEdit]) -> LineEdit:
    """To where its lines are once those other edits are made."""
    before = [other for other in made if other.path == edit.path and other.end <= edit.start]
    shift = sum(other.text.count("\n") - (other.end - other.start) for other in before)
    return replace(edit, start=edit.start + shift, end=edit.end + shift)


def _solution(unit: Unit, made: Sequence[LineEdit]) -> str:
    steps = [f"file={shlex.quote(f'./{unit.module.path}')}\n"]
    for edit in reversed(unit.stub):
        start = _moved(edit, made).start
        rest = start + edit.text.count("\n") + 1
        steps.append(
            f'{{ awk "NR <= {start}" "$file"; printf %s {shlex.quote(unit.removed_by(edit))}; '
            f'tail -n +{rest} "$file"; }} > "$file.new" && mv "$file.new" "$file"\n'
        )
    return "".join(steps)


def _check(exam: Exam) -> str:
    calls = [case.call.parts for case in exam.tests]
    job = {"module": exam.unit.module.name, "name": exam.unit.name, "imports": exam.imports, "calls": calls}
    values = {
        "OBSERVER": guest_source("observing.py"),
        "JOB": job,
        "OUTCOMES": [c.outcome for c in exam.tests],
    }
    lines = [f"{name} = {value!a}" for name, value in values.items()]
    return "\n".join([guest_source("checker.py"), "", *lines, f"check({', '.join(values)})\n"])


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
