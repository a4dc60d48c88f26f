"""What a list of tactics comes to. A prover runs them, and a judge that never sees them has the last word.

Lean takes seconds to start, so all episodes of a process share one of each, and what they have answered.
"""

import atexit
import functools
import threading
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from sapwood.core.deadlines import deadline_paused
from sapwood.core.errors import InputError, RunError
from sapwood.sandbox import SandboxSettings
from sapwood.tasks.lean.process import LeanProcess, Stopped

REMEMBERED = 50_000
# With these a tactic does IO, and could spoil the prover for other episodes. The verdict does not rest on it.
REFUSED = ("run_tac", "run_conv", "by_elab", "unsafe", "include_str")


@dataclass(frozen=True)
class Theorem:
    source: str  # a header, and then the statement under the name `_stated`, with `sorry` for its proof
    permitted: tuple[str, ...] = ()  # tactics, by their first word; all, if it is empty


@dataclass(frozen=True)
class State:
    goals: tuple[str, ...] = ()
    error: str = ""
    proved: bool = False


@dataclass(frozen=True)
class _Claim:
    """The prover's reply."""

    goals: tuple[str, ...] = ()
    error: str = ""
    proof: object = None


_CLAIMS = TypeAdapter(_Claim)


class Checker:
    def __init__(self, settings: SandboxSettings) -> None:
        self._prover, self._judge = (LeanProcess(name, settings) for name in ("prover.lean", "judge.lean"))
        self._turn = threading.Lock()
        self._remembered = functools.lru_cache(REMEMBERED)(self._work_out)

    def state(self, theorem: Theorem, tactics: tuple[str, ...]) -> State:
        with deadline_paused(), self._turn:
            return self._remembered(theorem, tactics)

    def start(self) -> None:
        """So that a Lean that cannot run says so once, and before a model loads."""
        try:
            self._prover.prepare()
            self._judge.prepare()
        except RunError as error:
            self.close()
            raise InputError(str(error), "state") from None

    def close(self) -> None:
        self._prover.close()
        self._judge.close()

    def _work_out(self, theorem: Theorem, tactics: tuple[str, ...]) -> State:
        try:
            reply = self._prover.ask(
                theorem.source, tactics=tactics, permitted=theorem.permitted, refused=REFUSED
            )
            claim = _CLAIMS.validate_python(reply)
            if claim.goals or claim.error:
                return State(claim.goals, claim.error)
            verdict = self._judge.ask(theorem.source, proof=claim.proof)
        except Stopped as stop:
            return State(error=str(stop))
        except ValidationError:
            return State(error="Lean's answer could not be read")
        return State(error=verdict.get("error", ""), proved=verdict.get("proved", False))


_making = threading.Lock()


def shared_checker(settings: SandboxSettings) -> Checker:
    with deadline_paused(), _making:
        return _checker(settings)


@functools.cache
def _checker(settings: SandboxSettings) -> Checker:
    atexit.register((checker := Checker(settings)).close)
    checker.start()
    return checker
