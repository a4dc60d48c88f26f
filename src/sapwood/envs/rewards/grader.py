"""Scoring a batch of replies with all the reward functions, so that a fault costs as few as it can."""

import asyncio
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from sapwood.config.settings import RolloutSettings
from sapwood.core.background import gather
from sapwood.core.episode import Failure, Score
from sapwood.core.redaction import redact_error
from sapwood.core.task import Task
from sapwood.envs.catalog import EnvSource
from sapwood.envs.live import Outage
from sapwood.envs.rewards.calibration import Calibration, calibrate
from sapwood.envs.rewards.functions import Result, RewardFunction, Rewards
from sapwood.envs.rewards.inputs import Presentation, Reply, TrainerState
from sapwood.envs.rewards.references import AnswerForm
from sapwood.envs.rewards.results import Value, Verdict
from sapwood.envs.rewards.signatures import Call
from sapwood.envs.rewards.stats import Evidence
from sapwood.envs.rewards.success import Scorer

log = logging.getLogger(__name__)

REPLIES_PER_TIMEOUT = 8  # a call on a batch gets `rollout.call_timeout` for each so many
MAX_OUTAGES_IN_A_ROW = 3


class CallGrader(Protocol):
    async def __call__(
        self, method: str, argument: Any, *, timeout: float, keeps_state: bool, name: str
    ) -> Any:
        """Call a method of the environment where the user's code runs. Raises `Outage`."""


class Grader:
    """Of one environment, for the length of a run."""

    def __init__(
        self, rewards: Rewards, source: EnvSource, settings: RolloutSettings, call_grader: CallGrader
    ) -> None:
        self.rewards = rewards
        self._settings = settings
        self._call_grader = call_grader
        self._mapped = tuple(source.settings.columns)
        self._evidence = Evidence()
        self._scorer = Scorer(
            evidence=self._evidence,
            functions=rewards.names,
            weights=source.settings.channels,
            chosen=source.options.get("success"),
            full_reward=source.options.get("full_reward"),
        )
        self._calibrating = asyncio.Lock()
        self._split_up: set[str] = set()
        self.trainer_state = TrainerState()
        self.group_size = 1
        # What calibration finds.
        self._presentation: Presentation | None = None
        self.answer_form = AnswerForm()
        self.wrong_scores: list[Score] = []
        self.has_success: bool | None = None  # None if it got no score

    async def calibrate(self, tasks: Sequence[Task]) -> Presentation:
        """On these tasks, unless that has been done."""
        async with self._calibrating:
            if self._presentation is None:
                calibration = await calibrate(self.rewards, tasks, self._verdicts)
                self._learn_from(calibration)
                self._presentation = calibration.best.presentation
        return self._presentation

    async def grade(self, replies: Sequence[Reply]) -> list[Score | Failure]:
        tasks = {reply.task.id: reply.task for reply in replies}
        presentation = await self.calibrate(list(tasks.values()))
        verdicts = await self._verdicts(replies, presentation)
        self._evidence.observe([reply.task for reply in replies], verdicts)
        return list(map(self._score, verdicts))

    def _learn_from(self, calibration: Calibration) -> None:
        self._evidence.learn_from(calibration, reads_answer=bool(self.rewards.columns()))
        best, plain = calibration.best, calibration.plain
        if right := self._scores(best.right):
            self._scorer.check_choice()
            self.has_success = any(score.success is not None for score in right)
        self.wrong_scores = self._scores([*best.wrong, *calibration.nonsense, *calibration.empty])
        self.answer_form = best.form
        if plain.presentation == best.presentation and plain.margin >= best.margin > 0:
            self._evidence.observe(calibration.tasks, plain.right)
            if sum(score.solved for score in self._scores(plain.right)) == len(plain.right):
                self.answer_form = plain.form  # the simplest that is solved

    def _scores(self, verdicts: Sequence[Verdict]) -> list[Score]:
        return [score for score in map(self._score, verdicts) if isinstance(score, Score)]

    def _score(self, verdict: Verdict) -> Score | Failure:
        if isinstance(verdict, Failure):
            return verdict
        if all(value.reward is None for value in verdict.values()):
            who = "every reward function" if len(verdict) > 1 else next(iter(verdict))
            summary = f"{who} gave None or NaN, which means no score; give 0 for a wrong reply"
            return Failure("verifier", summary, is_of_reply=bool(self._evidence.skip_bad_replies))
        return self._scorer.score(verdict)

    async def _verdicts(self, replies: Sequence[Reply], presentation: Presentation) -> list[Verdict]:
        # In the list's order, as a function may use what an earlier one has cached.
        by_function = {}
        for name, function in self.rewards.functions.items():
            if function.signature.takes_batch:
                by_function[name] = await self._of_batch(function, replies, presentation)
            else:
                by_function[name] = await gather(self._of_one(function, r, presentation) for r in replies)
        verdicts: list[Verdict] = []
        for results in zip(*by_function.values(), strict=True):
            failures = [result for result in results if isinstance(result, Failure)]
            values = [result for result in results if isinstance(result, Value)]
            verdicts.append(failures[0] if failures else dict(zip(by_function, values, strict=True)))
        return verdicts

    async def _of_batch(
        self, function: RewardFunction, replies: Sequence[Reply], presentation: Presentation
    ) -> Sequence[Value | Failure]:
        """If the call fails, find the replies that it fails on, and score the others together."""
        if len(replies) == 1:
            return [await self._of_one(function, replies[0], presentation)]
        whole = await self._call(function, replies, presentation)
        if not isinstance(whole, Failure):
            return whole
        alone = await self._one_by_one(function, replies, presentation)
        sound = [index for index, result in enumerate(alone) if isinstance(result, Value)]
        if len(sound) < 2:
            return alone
        again = await self._call(function, [replies[index] for index in sound], presentation)
        if isinstance(again, Failure):
            self._warn_of_splitting(function, again)
            return alone
        for index, value in zip(sound, again, strict=True):
            alone[index] = value
        return alone

    async def _one_by_one(
        self, function: RewardFunction, replies: Sequence[Reply], presentation: Presentation
    ) -> list[Value | Failure]:
        results: list[Value | Failure] = []
        for reply in replies:
            # A function that hangs on everything must not be waited for on each reply.
            is_down = len(results) >= MAX_OUTAGES_IN_A_ROW and all(map(_is_an_outage, results))
            results.append(results[-1] if is_down else await self._of_one(function, reply, presentation))
        return results

    async def _of_one(
        self, function: RewardFunction, reply: Reply, presentation: Presentation
    ) -> Value | Failure:
        """The same reply is tried again. A new one in its place would give the model a second chance."""
        result = await self._call(function, [reply], presentation)
        if isinstance(result, Failure) and result.is_of_reply and function.signature.takes_batch:
            # A function that compares replies may need a whole group, which is the least that TRL gives it.
            result = await self._call(function, [reply] * self.group_size, presentation)
        for _ in range(self._settings.retries):
            if isinstance(result, Failure):
                result = await self._call(function, [reply], presentation)
        return result if isinstance(result, Failure) else result[0]

    async def _call(
        self, function: RewardFunction, replies: Sequence[Reply], presentation: Presentation
    ) -> Result:
        is_trial = self._presentation is None
        call = Call(function.name, replies, presentation, self.trainer_state, self._mapped, is_trial)
        timeout = self._settings.call_timeout * math.ceil(len(replies) / REPLIES_PER_TIMEOUT)
        keeps_state = function.signature.takes_batch
        try:
            result = await self._call_grader(
                "call_reward", call, timeout=timeout, keeps_state=keeps_state, name=function.name
            )
        except Outage as outage:
            return outage.failure
        if isinstance(result, Failure):
            return replace(
                result, summary=redact_error(result.summary), traceback=redact_error(result.traceback)
            )
        return result

    def _warn_of_splitting(self, function: RewardFunction, failure: Failure) -> None:
        if self._presentation and function.name not in self._split_up:
            self._split_up.add(function.name)
            log.warning(
                "%s fails on a batch but not on any reply of it, so it gets one reply at a time: %s.",
                function.name,
                failure.summary,
            )


def _is_an_outage(result: Value | Failure) -> bool:
    return isinstance(result, Failure) and not result.is_of_reply
