"""Rewards that a recipe adds to the environment's. Each has its own channel, so success stays as it was."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from sapwood.chat.models import ChatModel
from sapwood.config.loader import with_harness
from sapwood.config.roles import RoleSettings
from sapwood.config.settings import JUDGE, Recipe
from sapwood.core.deadlines import deadline
from sapwood.core.episode import ANSWERED, Episode, Failure, Score
from sapwood.core.errors import RunError
from sapwood.core.players import role_of, split_by_player
from sapwood.envs.hosts import EnvError, ThreadHost
from sapwood.verifiers.ratings import BY_CRITERION, BY_IMPORTANCE, BY_PROGRESS, rate

PROCESS_CHANNEL = "process"


@dataclass
class RewardShaper:
    recipe: Recipe
    rules: Mapping[str, Callable[[Episode], Any]]  # the user's, by their key in `[reward]`
    judge: ChatModel | None = None

    async def shape(self, episode: Episode) -> Episode:
        """If a rule or the judge fails, the episode is unscored."""
        if episode.score is None:
            return episode
        try:
            return await self._shaped(episode, episode.score)
        except EnvError as error:
            failure = Failure("verifier", f"a rule of [reward] raised {error.summary}", error.trace)
        except TimeoutError:
            failure = Failure("verifier", "a rule of [reward] took too long (rollout.call_timeout)")
        except RunError as error:
            failure = Failure("verifier", str(error))
        return replace(episode, score=None, failure=failure)

    async def _shaped(self, episode: Episode, score: Score) -> Episode:
        recipe, turns, added = self.recipe, list(episode.turns), {}
        reward = recipe.reward
        scale = recipe.env.members.get(episode.env, recipe.env).channels
        if penalty := self._overlong(episode):
            added["overlong"] = penalty
        if reward.assertion_scale and (
            checks := [ok for name, ok in score.assertions.items() if name != ANSWERED]
        ):
            added["assertions"] = sum(checks) / reward.assertion_scale - (
                score.success or 0.0
            )  # in its place
        if reward.rubric:
            added["rubric"] = fmean(
                map(fmean, await self._rate(episode, BY_CRITERION, self._rubric(episode)))
            )
        if reward.process:
            rewards = [
                scale.get(PROCESS_CHANNEL, 1.0) * value for value in await self._process_rewards(episode)
            ]
            turns = [
                replace(t, shaping={**t.shaping, PROCESS_CHANNEL: r}) if t.purpose == "action" else t
                for t, r in zip(turns, rewards, strict=True)
            ]
        if reward.turn_weights:
            weights = turn_weights(await self._raw_weights(episode), [turn.sampled_tokens for turn in turns])
            turns = [
                replace(turn, weight=turn.weight * weight)
                for turn, weight in zip(turns, weights, strict=True)
            ]
        if reward.only_for:
            turns = [turn if turn.purpose in reward.only_for else replace(turn, weight=0.0) for turn in turns]
        shaping = {**score.shaping, **{name: scale.get(name, 1.0) * value for name, value in added.items()}}
        return replace(episode, turns=tuple(turns), score=replace(score, shaping=shaping))

    def _overlong(self, episode: Episode) -> float:
        """In a team, of the trained player who comes nearest to its role's cap."""
        recipe, penalties = self.recipe, [0.0]
        if not recipe.algorithm.overlong:
            return 0.0
        for part in split_by_player(episode):
            role = recipe.roles.get(role_of(part), RoleSettings())
            cap = with_harness(recipe, role.harness).harness.max_turn_tokens
            penalties += [overlong(part, cap, recipe.algorithm.overlong)] * bool(part.sampled_tokens)
        return min(penalties)

    def _rubric(self, episode: Episode) -> Sequence[str]:
        own = episode.task.data.get("rubric")
        if isinstance(own, str):  # as a CSV file has it
            own = [line.strip() for line in own.splitlines() if line.strip()]
        return list(map(str, own)) if own and isinstance(own, list | tuple) else self.recipe.reward.rubric

    async def _process_rewards(self, episode: Episode) -> list[float]:
        if self.recipe.reward.process != JUDGE:
            return await self._by_rule("process", episode)
        return [2 * fmean(draws) - 1 for draws in zip(*await self._rate(episode, BY_PROGRESS), strict=True)]

    async def _raw_weights(self, episode: Episode) -> list[list[float]]:
        if self.recipe.reward.turn_weights == JUDGE:
            return await self._rate(episode, BY_IMPORTANCE)
        if min(weights := await self._by_rule("turn_weights", episode)) < 0:
            raise RunError(f"reward.turn_weights gave {weights!r:.80}; give no weight below 0")
        return [weights]

    async def _rate(self, episode: Episode, measure: str, criteria: Sequence[str] = ()) -> list[list[float]]:
        """The judge sees only the actions. Any other turn gets their mean."""
        assert self.judge
        if not (actions := tuple(episode.actions)):
            return [[0.0] * len(criteria or episode.turns)]
        draws = await rate(
            self.judge, replace(episode, turns=actions), measure, criteria, self.recipe.reward.draws
        )

        def for_every_turn(draw: list[float]) -> list[float]:
            ratings = iter(draw)
            return [next(ratings) if turn.purpose == "action" else fmean(draw) for turn in episode.turns]

        return draws if criteria else list(map(for_every_turn, draws))

    async def _by_rule(self, key: str, episode: Episode) -> list[float]:
        host = ThreadHost(lambda: self.rules[key])
        try:
            async with deadline(self.recipe.rollout.call_timeout):
                await host.open()
                given = await host.call("__call__", episode)
        finally:
            await host.release()
        try:
            values = [float(value) for value in given]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(episode.turns) or not all(map(math.isfinite, values)):
            raise RunError(f"reward.{key} gave {given!r:.80}; give a list with a finite number for each turn")
        return values


def overlong(episode: Episode, cap: int, share: float) -> float:
    """DAPO's: from 0 to -1, as the longest reply goes through the last `share` of the token cap."""
    longest = max((len(turn.reply_ids) for turn in episode.actions), default=0)
    return max(-1.0, min(0.0, (cap - longest) / (share * cap) - 1)) if share else 0.0


def turn_weights(draws: Sequence[Sequence[float]], tokens: Sequence[int]) -> list[float]:
    """Faraday's: each draw is scaled to a mean of 1 over tokens, so it moves credit and adds none."""

    def scaled(raw: Sequence[float]) -> list[float]:
        total = sum(weight * count for weight, count in zip(raw, tokens, strict=True))
        return [weight * sum(tokens) / total if total else 1.0 for weight in raw]

    return [fmean(weights) for weights in zip(*map(scaled, draws), strict=True)]
