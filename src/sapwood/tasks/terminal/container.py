"""A sandbox in the place of a Harbor task's container."""

import json
import shlex
from statistics import fmean

from sapwood.core.episode import Score
from sapwood.core.errors import InputError, RunError
from sapwood.sandbox import Outcome, Sandbox, SandboxSettings
from sapwood.sandbox.backends import SandboxLayout
from sapwood.tasks.terminal.dockerfile import CONTEXT
from sapwood.tasks.terminal.harbor import BuildStage, HarborTask

_PROGRAMS = "/.programs"
# These are emptied before the tests run, so that nothing of the agent's is left in them.
_RESERVED_FOLDERS = ("/tests", "/logs", "/solution", CONTEXT, _PROGRAMS)
_EMPTY_FOLDERS = "chmod -R u+rwx {0} 2>/dev/null; find {0} -mindepth 1 -delete"
_SET_UP = f"""
import os, sys
for name in ("verifier", "agent", "artifacts"):
    os.mkdir("/logs/" + name)
for name in ("python", "python3"):
    os.symlink(sys.executable, "{_PROGRAMS}/" + name)
"""


def require_isolation(settings: SandboxSettings) -> None:
    if settings.backend == "unisolated":
        raise InputError(
            "A Harbor task writes to /app, /tests and /logs, which without isolation are your own. "
            "Leave env.sandbox.backend out."
        )


class Container:
    """A sandbox that is built as the task's Dockerfile says, and then runs the task's tests."""

    def __init__(self, task: HarborTask, settings: SandboxSettings) -> None:
        require_isolation(settings)
        self._task = task
        folders = {*_RESERVED_FOLDERS, *task.start.build.folders, *task.tests.build.folders}
        self.box = Sandbox(settings, _layout=SandboxLayout(folders=tuple(sorted(folders))))

    def start(self) -> None:
        self.box.python(_SET_UP)
        self._build(self._task.start)
        self.box.run(["sh", "-c", _EMPTY_FOLDERS.format(CONTEXT)])

    def in_workdir(self, command: str) -> str:
        """Wrap a command, so that a new shell, as after a limit or an `exit`, enters the task's folder."""
        return f'[ "${{_entered-}}" ] || {{ _entered=1; {_enter_command(self._task.start)}; }}\n{command}'

    def verify(self) -> Score:
        """Run the tests, after removing the agent's jobs and whatever it left where the tests go."""
        self.box.end_jobs()
        tests = self._task.tests
        workdir = shlex.quote(tests.build.workdir)
        empty_folders = _EMPTY_FOLDERS.format(" ".join(_RESERVED_FOLDERS))
        cleanup = f"{empty_folders} && cd /app && mkdir -p {workdir} && cd {workdir}"
        if not (self.box.run(["sh", "-c", cleanup]).ok and self.box.python(_SET_UP).ok):
            return Score(0.0)  # only the agent can have put something in the way
        self._build(tests)
        # Without PYTHONNOUSERSITE, Python would run what the agent left in its home folder.
        script = f"{_enter_command(tests)} && chmod +x /tests/test.sh && PYTHONNOUSERSITE=1 /tests/test.sh"
        outcome = self.box.run(["bash", "-c", script], seconds=tests.seconds)
        self.box.end_jobs()
        return Score(0.0) if outcome.limit else self._reward(outcome)

    def _build(self, stage: BuildStage) -> None:
        self.box.write({f"{CONTEXT}/{name}": bytes.fromhex(data) for name, data in stage.files.items()})
        modes = [f"chmod +x {shlex.quote(f'{CONTEXT}/{name}')}" for name in stage.executable]
        script = "\n".join([f"export PATH={_PROGRAMS}:$PATH", "cd /app", *modes, *stage.build.script])
        outcome = self.box.run(["bash", "-ec", script], seconds=self._task.start.seconds)
        if not outcome.ok:
            raise RunError(
                f"Its Dockerfile failed in the sandbox, so it needs Docker: {_output_tail(outcome)}", "tasks"
            )
        self.box.end_jobs()

    def _reward(self, outcome: Outcome) -> Score:
        """Read the score that the tests wrote: a number, or an object of named numbers."""
        file = self.box.run(["cat", "/logs/verifier/reward.json"])
        if not file.ok:
            file = self.box.run(["cat", "/logs/verifier/reward.txt"])
        text = file.output
        try:
            values = json.loads(text) if text.lstrip().startswith("{") else {"reward": text}
            rewards = {name: float(value) for name, value in values.items()}
            success = rewards["reward"] if "reward" in rewards else fmean(rewards.values())
        except (ValueError, TypeError):
            raise RunError(
                "tests/test.sh left no number in /logs/verifier/reward.txt or reward.json: "
                f"{_output_tail(outcome)}",
                "verifier",
            ) from None
        assertions = {name: reward >= 1 for name, reward in rewards.items() if name != "reward"}
        return Score(success, assertions=assertions)


def _enter_command(stage: BuildStage) -> str:
    """Return the command that gives a shell the stage's variables and working folder."""
    exports = [f"export PATH={_PROGRAMS}:$PATH", *stage.build.exports]
    return "; ".join([*exports, f"cd {shlex.quote(stage.build.workdir)}"])


def _output_tail(outcome: Outcome) -> str:
    return str(outcome)[-200:]
