"""The output folder: a recipe, and tasks in the layout that the terminal environment reads."""

import contextlib
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from sapwood.core.errors import InputError, RunError
from sapwood.core.task import Split
from sapwood.envs.files.workspaces import MANIFEST, SHARED, LineEdit, TaskManifest, apply_edits, files_digest
from sapwood.forge.drafter import TaskDraft
from sapwood.forge.executor import guest_source
from sapwood.forge.settings import ForgeSettings
from sapwood.forge.suite import TestSuite
from sapwood.forge.units import Unit
from sapwood.runs.atomic import PARTIAL, remove

RECIPE = "recipe.toml"
REPORT = "report.json"
TASKS = "tasks"
CHECK = "checks/behaviour.py"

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
def staging_folder(out: Path, sources: Sequence[Path]) -> Iterator[Path]:
    """Yield a folder to fill. What it holds moves to `out` at the end, and after an error nothing is left."""
    staging = out / PARTIAL
    try:
        for source in sources:
            if out.resolve().is_relative_to(source.resolve()):
                raise InputError(f"{out} lies in {source}, which forge never changes. Choose another --out.")
        if staging.exists():  # it is hidden, so `out` looks empty to the user
            raise InputError(f"Another run of forge is filling {staging}, or was killed. Wait, or delete it.")
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} is not an empty folder. Choose another --out, or delete it.")
        created = [folder for folder in (out, *out.parents) if not folder.exists()]
        staging.mkdir(parents=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot make {out}: {error}. Choose another --out.") from None
    try:
        yield staging
        # In this order the recipe comes last, so a folder that has one is complete.
        for path in sorted(staging.iterdir(), reverse=True):
            path.rename(out / path.name)
    except OSError as error:
        raise RunError(f"Could not write {out}: {error}. Make room, and run it again.") from error
    finally:
        remove(staging)
        with contextlib.suppress(OSError):  # after a success they are not empty, and stay
            for folder in created:
                folder.rmdir()


def write_recipe(folder: Path, settings: ForgeSettings) -> None:
    changes = settings.sandbox.model_dump(exclude_defaults=True)
    sandbox = "".join(f"sandbox.{key} = {json.dumps(value)}\n" for key, value in changes.items())
    _write(folder / RECIPE, _RECIPE.format(tasks=TASKS, sandbox=sandbox, max_turns=settings.max_turns))


def write_tasks(
    folder: Path, files: Mapping[str, bytes], drafts: Sequence[TaskDraft], splits: Mapping[str, Split]
) -> None:
    """Replace `folder` by one shared copy of the workspace, and a subfolder for each task."""
    remove(folder)

    # Held-out functions are stubs in the shared copy, so that no training task shows their answers.
    shared_edits = [edit for draft in drafts if splits[draft.unit.id] != "train" for edit in draft.unit.stub]
    shared_files = apply_edits(files, shared_edits)
    for name, data in shared_files.items():
        _write(folder / SHARED / name, data)
    shared_digest = files_digest(shared_files)

    for draft in drafts:
        unit = draft.unit
        own_edits = [edit for edit in unit.stub if edit not in shared_edits]
        manifest = TaskManifest(
            format=1,
            split=splits[unit.id],
            shared=shared_digest,
            edits=tuple(_shifted(edit, shared_edits) for edit in own_edits),
            sealed=True,
        )
        task_folder = folder / unit.id
        _write(task_folder / MANIFEST, json.dumps(asdict(manifest), indent=1) + "\n")
        _write(task_folder / "instruction.md", draft.statement)
        _write(task_folder / CHECK, _check_script(draft.suite))
        _write(task_folder / "solution.sh", _solution_script(unit, [*shared_edits, *own_edits]))


def _shifted(edit: LineEdit, applied: Sequence[LineEdit]) -> LineEdit:
    """Move an edit to where its lines are once the `applied` edits have been made."""
    above = [other for other in applied if other.path == edit.path and other.end <= edit.start]
    shift = sum(other.text.count("\n") - (other.end - other.start) for other in above)
    return replace(edit, start=edit.start + shift, end=edit.end + shift)


def _solution_script(unit: Unit, applied: Sequence[LineEdit]) -> str:
    """Write a shell script that puts the original code back."""
    path = shlex.quote(f"./{unit.module.path}")
    commands = [f"file={path}\n"]
    # From the bottom up, so that the line numbers of the other edits still hold.
    for edit in reversed(unit.stub):
        lines_before = _shifted(edit, applied).start
        first_line_after = lines_before + edit.text.count("\n") + 1
        original = shlex.quote(unit.removed_by(edit))
        commands.append(
            f'{{ awk "NR <= {lines_before}" "$file"; printf %s {original}; '
            f'tail -n +{first_line_after} "$file"; }} > "$file.new" && mv "$file.new" "$file"\n'
        )
    return "".join(commands)


def _check_script(suite: TestSuite) -> str:
    """Write the hidden test as one file, which needs nothing of Sapwood to run."""
    job = {
        "module": suite.unit.module.name,
        "name": suite.unit.name,
        "imports": suite.imports,
        "calls": [case.call.parts for case in suite.tests],
    }
    outcomes = [case.outcome for case in suite.tests]
    lines = [
        guest_source("checker.py"),
        "",
        f"OBSERVER = {guest_source('observer.py')!a}",
        f"JOB = {job!a}",
        f"OUTCOMES = {outcomes!a}",
        "check(OBSERVER, JOB, OUTCOMES)\n",
    ]
    return "\n".join(lines)


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
