"""`harness.search`: several attempts, of which one counts. Best of N and Reflexion are here."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from sapwood.core.episode import Ending, Score
from sapwood.core.message import Message
from sapwood.core.usage import Usage, metered
from sapwood.envs.live import EpisodeEnv
from sapwood.harness.attempt import Attempt
from sapwood.harness.history import History
from sapwood.harness.parts.guards import GuardStop
from sapwood.harness.trace import Trace

if TYPE_CHECKING:
    from sapwood.harness.harness import Harness

MOST_REFLECTIONS = 3

Open = Callable[[], AbstractAsyncContextManager[EpisodeEnv]]  # a fresh instance of the environment


@dataclass(frozen=True)
class Outcome:
    course: History
    ending: Ending
    last_observation: tuple[Message, ...]
    score: Score
    belief: float  # all that the search knows of it: from 0 to 1, unless it is a total reward


@dataclass
class Searcher:
    harness: "Harness"
    open_env: Open
    trace: Trace
    outcomes: list[Outcome] = field(default_factory=list)
    reflections: tuple[str, ...] = ()
    _usage: Usage = field(default_factory=Usage)

    async def run(self, search: Callable[["Searcher"], Awaitable[None]]) -> tuple[Ending, Score | None]:
        """The first attempt that is believed best counts, or one that a guard stopped.

        The others' actions become trials.
        """
        try:
            with metered(self._usage):
                await search(self)
        except GuardStop:
            if not self.outcomes:
                return "guard", None
        best = max(self.outcomes, key=lambda one: (one.ending == "guard", one.belief))
        turns = self.trace.turns
        counting = {move.turn for move in best.course.moves}
        for at, turn in enumerate(turns):
            if turn.purpose == "action" and at not in counting:
                turns[at] = replace(turn, purpose="trial", shaping={})
        self.trace.last_observation = best.last_observation
        return best.ending, best.score if turns else None

    @property
    def is_over(self) -> bool:
        """An attempt that has begun is played to its end, even past the budget."""
        budget = self.harness.settings.search_tokens
        is_spent = budget is not None and self._usage.tokens >= budget
        is_stuck = not self.trace.turns  # as the prompt fills the context
        return any(is_spent or is_stuck or self._is_final(one) for one in self.outcomes)

    def _is_final(self, outcome: Outcome) -> bool:
        # A total reward does not say whether another attempt could earn more.
        is_a_total = self.harness.settings.feedback == "verifier" and outcome.score.success is None
        return outcome.ending == "guard" or (outcome.belief >= 1 and not is_a_total)

    @property
    def exploring(self) -> float:
        """The temperature at which tries differ, even in a greedy evaluation."""
        return self.trace.temperature or 1.0

    async def finish(self, attempt: Attempt, env: EpisodeEnv, ending: Ending) -> Outcome:
        score, course = await env.verify(), attempt.course
        belief = score.outcome if self.harness.settings.feedback == "verifier" else await self.rate(course)
        self.outcomes.append(Outcome(course, ending, self.trace.last_observation, score, belief))
        return self.outcomes[-1]

    async def rate(self, course: History) -> float:
        return await self.harness.rater.rate(course, self.trace)

    async def reflect(self, outcome: Outcome) -> None:
        reflection = await self.harness.asides.say("reflection", outcome.course.story(), self.trace)
        # A small model would imitate a bad action that it is shown.
        tried = ", ".join(move.line for move in outcome.course.standing if not move.is_bad)
        note = f"{tried} failed. {reflection}" if tried else reflection
        note = self.harness.client.shorten(note, 2 * self.harness.settings.aside_tokens)
        self.reflections = (*self.reflections, note)[-MOST_REFLECTIONS:]


async def in_turn(searcher: Searcher) -> None:
    """Each from the start. With Reflexion, it reads what the model made of the last failures."""
    harness, trace = searcher.harness, searcher.trace
    for number in range(harness.settings.attempts):
        if number and harness.settings.search == "reflexion":
            await searcher.reflect(searcher.outcomes[-1])
            if searcher.is_over:
                return
        async with searcher.open_env() as env:
            attempt = await Attempt.begin(harness, env, trace, searcher.reflections)
            ending = await attempt.play_out(searcher.exploring if number else trace.temperature)
            await searcher.finish(attempt, env, ending)
        if searcher.is_over:
            return
