"""A sandbox in the place of a Harbor task's container."""

import json
import shlex
from statistics import fmean

from sapwood.core.episode import Score
from sapwood.core.errors import InputError, RunError
from sapwood.sandbox import Outcome, Sandbox, SandboxSettings
from sapwood.sandbox.backends import SandboxLayout
from sapwood.tasks.terminal.dockerfile import CONTEXT
from sapwood.tasks.terminal.harbor import HarborTask, Stage

_PROGRAMS = "/.programs"
_OURS = ("/tests", "/logs", "/solution", CONTEXT, _PROGRAMS)
_EMPTY = "chmod -R u+rwx {0} 2>/dev/null; find {0} -mindepth 1 -delete"
_LAY_OUT = f"""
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
    def __init__(self, task: HarborTask, settings: SandboxSettings) -> None:
        require_isolation(settings)
        self._task = task
        folders = {*_OURS, *task.start.build.folders, *task.tests.build.folders}
        self.box = Sandbox(settings, _layout=SandboxLayout(folders=tuple(sorted(folders))))

    def start(self) -> None:
        self.box.python(_LAY_OUT)
        self._build(self._task.start)
        self.box.run(["sh", "-c", _EMPTY.format(CONTEXT)])

    def in_place(self, command: str) -> str:
        """A new shell, as there is after a limit or an `exit`, first goes to the task's folder."""
        return f'[ "${{_entered-}}" ] || {{ _entered=1; {_entering(self._task.start)}; }}\n{command}'

    def verify(self) -> Score:
        """Nothing that the agent started, or left where the tests and their reward go, is still there."""
        self.box.end_jobs()
        tests = self._task.tests
        workdir = shlex.quote(tests.build.workdir)
        clearing = f"{_EMPTY.format(' '.join(_OURS))} && cd /app && mkdir -p {workdir} && cd {workdir}"
        if not (self.box.run(["sh", "-c", clearing]).ok and self.box.python(_LAY_OUT).ok):
            return Score(0.0)  # only the agent can have put something in the way
        self._build(tests)
        # Else Python would run what the agent left in its home folder.
        script = f"{_entering(tests)} && chmod +x /tests/test.sh && PYTHONNOUSERSITE=1 /tests/test.sh"
        outcome = self.box.run(["bash", "-c", script], seconds=tests.seconds)
        self.box.end_jobs()
        return Score(0.0) if outcome.limit else self._reward(outcome)

    def _build(self, stage: Stage) -> None:
        self.box.write({f"{CONTEXT}/{name}": bytes.fromhex(data) for name, data in stage.files.items()})
        modes = [f"chmod +x {shlex.quote(f'{CONTEXT}/{name}')}" for name in stage.executable]
        script = "\n".join([f"export PATH={_PROGRAMS}:$PATH", "cd /app", *modes, *stage.build.script])
        outcome = self.box.run(["bash", "-ec", script], seconds=self._task.start.seconds)
        if not outcome.ok:
            raise RunError(
                f"Its Dockerfile failed in the sandbox, so it needs Docker: {_end(outcome)}", "tasks"
            )
        self.box.end_jobs()

    def _reward(self, outcome: Outcome) -> Score:
        if not (said := self.box.run(["cat", "/logs/verifier/reward.json"])).ok:
            said = self.box.run(["cat", "/logs/verifier/reward.txt"])
        try:
            named = json.loads(said.output) if said.output.lstrip()[:1] == "{" else {"reward": said.output}
            rewards = {name: float(value) for name, value in named.items()}
            success = rewards["reward"] if "reward" in rewards else fmean(rewards.values())
        except (ValueError, TypeError):
            raise RunError(
                f"tests/test.sh left no number in /logs/verifier/reward.txt or reward.json: {_end(outcome)}",
                "verifier",
            ) from None
        return Score(success, assertions={name: v >= 1 for name, v in rewards.items() if name != "reward"})


def _entering(stage: Stage) -> str:
    exports = [f"export PATH={_PROGRAMS}:$PATH", *stage.build.exports]
    return "; ".join([*exports, f"cd {shlex.quote(stage.build.workdir)}"])


def _end(outcome: Outcome) -> str:
    return str(outcome)[-200:]
