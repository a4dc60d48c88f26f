"""`harness.search`: several attempts, of which one counts. Best of N and Reflexion are here."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from sapwood.core.episode import Ending, Score
from sapwood.core.message import Message
from sapwood.core.usage import Usage, metered
from sapwood.envs.live import EpisodeEnv
from sapwood.harness.attempt import Attempt
from sapwood.harness.base import BaseHarness
from sapwood.harness.env_control import OpenEnv
from sapwood.harness.history import History
from sapwood.harness.parts.guards import GuardStop
from sapwood.harness.trace import Trace

MAX_REFLECTIONS = 3
EXPLORATION_TEMPERATURE = 1.0


@dataclass(frozen=True)
class AttemptResult:
    """An attempt that has been played to its end."""

    history: History
    ending: Ending
    last_observation: tuple[Message, ...]
    score: Score  # the search itself sees it only under `harness.feedback = "verifier"`
    feedback: float  # all that the search knows of it: from 0 to 1, unless it is a total reward


@dataclass
class Searcher:
    """The state of one episode's search, with the operations that every kind of search uses."""

    harness: BaseHarness
    open_env: OpenEnv
    trace: Trace
    results: list[AttemptResult] = field(default_factory=list)
    reflections: tuple[str, ...] = ()
    _usage: Usage = field(default_factory=Usage)

    async def run(self, search: Callable[["Searcher"], Awaitable[None]]) -> tuple[Ending, Score | None]:
        """Search, and return the ending and the score of the attempt that counts.

        That is one that a guard stopped, or else the first with the best feedback.
        """
        try:
            with metered(self._usage):
                await search(self)
        except GuardStop:
            if not self.results:
                return "guard", None
        best = max(self.results, key=lambda result: (result.ending == "guard", result.feedback))

        # The actions of the other attempts become trials, which are trained but earn no shaping.
        turns = self.trace.turns
        of_best = {transition.turn_index for transition in best.history.transitions}
        for index, turn in enumerate(turns):
            if turn.purpose == "action" and index not in of_best:
                turns[index] = replace(turn, purpose="trial", shaping={})
        self.trace.last_observation = best.last_observation
        if not turns:
            return best.ending, None
        return best.ending, best.score

    @property
    def is_over(self) -> bool:
        """Whether to stop. That takes one result, so the first attempt is played even past the budget."""
        if not self.results:
            return False
        budget = self.harness.settings.search_tokens
        is_over_budget = budget is not None and self._usage.tokens >= budget
        prompt_fills_context = not self.trace.turns
        return is_over_budget or prompt_fills_context or any(map(self._ends_search, self.results))

    def temperature(self, number: int) -> float:
        """The temperature of a try, counted from 0. Later tries must differ, even in a greedy evaluation."""
        if number > 0 and self.trace.temperature == 0:
            return EXPLORATION_TEMPERATURE
        return self.trace.temperature

    async def finish(self, attempt: Attempt, env: EpisodeEnv, ending: Ending) -> None:
        """Verify an attempt that has ended, get its feedback, and add it to the results."""
        score = await env.verify()
        if self.harness.settings.feedback == "verifier":
            feedback = score.outcome
        else:
            feedback = await self.rate(attempt.history)
        self.results.append(
            AttemptResult(attempt.history, ending, self.trace.last_observation, score, feedback)
        )

    async def rate(self, history: History) -> float:
        return await self.harness.rater.rate(history, self.trace)

    async def reflect(self) -> None:
        """Have the model say why the last attempt failed, for later attempts to read."""
        harness = self.harness
        history = self.results[-1].history
        reflection = await harness.auxiliary_calls.ask("reflection", history.as_text(), self.trace)
        # A small model would imitate a bad action that it is shown.
        tried = ", ".join(transition.line for transition in history.counted if not transition.is_bad)
        note = f"{tried} failed. {reflection}" if tried else reflection
        note = harness.client.shorten(note, 2 * harness.settings.aside_tokens)
        self.reflections = (*self.reflections, note)[-MAX_REFLECTIONS:]

    def _ends_search(self, result: AttemptResult) -> bool:
        # A total reward does not say whether another attempt could earn more.
        is_a_total = self.harness.settings.feedback == "verifier" and result.score.success is None
        return result.ending == "guard" or (result.feedback >= 1 and not is_a_total)


async def sequential_search(searcher: Searcher) -> None:
    """Play each attempt from the start. With Reflexion, the model first reflects on its last failure."""
    harness = searcher.harness
    for number in range(harness.settings.attempts):
        if number > 0 and harness.settings.search == "reflexion":
            await searcher.reflect()
            if searcher.is_over:
                return
        async with searcher.open_env() as env:
            attempt = await Attempt.begin(harness, env, searcher.trace, searcher.reflections)
            ending = await attempt.run(searcher.temperature(number))
            await searcher.finish(attempt, env, ending)
        if searcher.is_over:
            return
