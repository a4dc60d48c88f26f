"""Checking a list of tactics. A prover runs them, and a judge that never sees them checks the proof.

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
from sapwood.tasks.lean.process import LeanProcess, LeanStopped

MAX_CACHED_STATES = 50_000
# With these a tactic does IO, and could spoil the prover for other episodes. The verdict does not rest on it.
REFUSED = ("run_tac", "run_conv", "by_elab", "unsafe", "include_str")


@dataclass(frozen=True)
class Theorem:
    """A statement to prove, as Lean source."""

    source: str  # a header, and then the statement under the name `_stated`, with `sorry` for its proof
    permitted: tuple[str, ...] = ()  # tactics, by their first word; all, if it is empty


@dataclass(frozen=True)
class ProofState:
    """Where a list of tactics leads."""

    goals: tuple[str, ...] = ()
    error: str = ""
    proved: bool = False


@dataclass(frozen=True)
class _ProverReply:
    """What the prover says: the open goals, an error, or else a proof term for the judge."""

    goals: tuple[str, ...] = ()
    error: str = ""
    proof: object = None


_PROVER_REPLY = TypeAdapter(_ProverReply)


class ProofChecker:
    """Runs tactics in the prover, has the judge check a finished proof, and caches the states."""

    def __init__(self, settings: SandboxSettings) -> None:
        self._prover = LeanProcess("prover.lean", settings)
        self._judge = LeanProcess("judge.lean", settings)
        self._lock = threading.Lock()
        self._cached_state = functools.lru_cache(MAX_CACHED_STATES)(self._compute_state)

    def state(self, theorem: Theorem, tactics: tuple[str, ...]) -> ProofState:
        with deadline_paused(), self._lock:
            return self._cached_state(theorem, tactics)

    def start(self) -> None:
        """Start both processes, so that a Lean that cannot run says so once, and before a model loads."""
        try:
            self._prover.prepare()
            self._judge.prepare()
        except RunError as error:
            self.close()
            raise InputError(str(error), "state") from None

    def close(self) -> None:
        self._prover.close()
        self._judge.close()

    def _compute_state(self, theorem: Theorem, tactics: tuple[str, ...]) -> ProofState:
        try:
            raw_reply = self._prover.ask(
                theorem.source, tactics=tactics, permitted=theorem.permitted, refused=REFUSED
            )
            reply = _PROVER_REPLY.validate_python(raw_reply)
            if reply.goals or reply.error:
                return ProofState(reply.goals, reply.error)
            verdict = self._judge.ask(theorem.source, proof=reply.proof)
        except LeanStopped as stop:
            return ProofState(error=str(stop))
        except ValidationError:
            return ProofState(error="Lean's answer could not be read")
        return ProofState(error=verdict.get("error", ""), proved=verdict.get("proved", False))


_creation_lock = threading.Lock()


def shared_checker(settings: SandboxSettings) -> ProofChecker:
    """Return the checker that all episodes of this process share."""
    with deadline_paused(), _creation_lock:
        return _checker(settings)


@functools.cache
def _checker(settings: SandboxSettings) -> ProofChecker:
    checker = ProofChecker(settings)
    atexit.register(checker.close)
    checker.start()
    return checker
