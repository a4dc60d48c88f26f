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
from sapwood.core.episode import ANSWERED, Episode, Failure, Score, Turn
from sapwood.core.errors import RunError
from sapwood.core.players import role_of, split_by_player
from sapwood.envs.hosts import EnvError, ThreadHost
from sapwood.verifiers.ratings import BY_CRITERION, BY_IMPORTANCE, BY_PROGRESS, rate

PROCESS_CHANNEL = "process"


@dataclass
class RewardShaper:
    """Applies `[reward]` and `algorithm.overlong` to episodes that their environment has scored."""

    recipe: Recipe
    rules: Mapping[str, Callable[[Episode], Any]]  # the user's, by their key in `[reward]`
    judge: ChatModel | None = None

    async def shape(self, episode: Episode) -> Episode:
        """Add rewards and turn weights to an episode. It becomes unscored if a rule or the judge fails."""
        if episode.score is None:
            return episode
        try:
            score = await self._shape_score(episode, episode.score)
            turns = await self._shape_turns(episode)
        except EnvError as error:
            failure = Failure("verifier", f"a rule of [reward] raised {error.summary}", error.trace)
        except TimeoutError:
            failure = Failure("verifier", "a rule of [reward] took too long (rollout.call_timeout)")
        except RunError as error:
            failure = Failure("verifier", str(error))
        else:
            return replace(episode, turns=tuple(turns), score=score)
        return replace(episode, score=None, failure=failure)

    async def _shape_score(self, episode: Episode, score: Score) -> Score:
        """Add the rewards that are for the episode as a whole."""
        settings = self.recipe.reward
        added = {}
        penalty = self._overlong_penalty(episode)
        if penalty:
            added["overlong"] = penalty
        checks = [passed for name, passed in score.assertions.items() if name != ANSWERED]
        if settings.assertion_scale and checks:
            # Success is subtracted, so that the checks take its place in the total.
            added["assertions"] = sum(checks) / settings.assertion_scale - (score.success or 0.0)
        if settings.rubric:
            draws = await self._ask_judge(episode, BY_CRITERION, self._rubric(episode))
            added["rubric"] = fmean(map(fmean, draws))
        scaled = {channel: self._scale(episode, channel) * value for channel, value in added.items()}
        return replace(score, shaping={**score.shaping, **scaled})

    async def _shape_turns(self, episode: Episode) -> list[Turn]:
        """Add the rewards and the weights that are for single turns."""
        settings = self.recipe.reward
        turns = list(episode.turns)
        if settings.process:
            scale = self._scale(episode, PROCESS_CHANNEL)
            for index, reward in enumerate(await self._process_rewards(episode)):
                turn = turns[index]
                if turn.purpose == "action":
                    turns[index] = replace(turn, shaping={**turn.shaping, PROCESS_CHANNEL: scale * reward})
        if settings.turn_weights:
            draws = await self._raw_weights(episode)
            weights = turn_weights(draws, [turn.sampled_tokens for turn in turns])
            turns = [
                replace(turn, weight=turn.weight * weight)
                for turn, weight in zip(turns, weights, strict=True)
            ]
        # The other turns stay in the context, and a weight of 0 takes their advantage away.
        if settings.only_for:
            turns = [
                turn if turn.purpose in settings.only_for else replace(turn, weight=0.0) for turn in turns
            ]
        return turns

    def _scale(self, episode: Episode, channel: str) -> float:
        """The factor that `env.channels` gives a channel in the episode's environment."""
        env_settings = self.recipe.env.members.get(episode.env, self.recipe.env)
        return env_settings.channels.get(channel, 1.0)

    def _overlong_penalty(self, episode: Episode) -> float:
        """In a team, the penalty is that of the trained player who comes nearest to its role's token cap."""
        recipe = self.recipe
        if not recipe.algorithm.overlong:
            return 0.0
        penalty = 0.0
        for player_episode in split_by_player(episode):
            if player_episode.sampled_tokens:
                role = recipe.roles.get(role_of(player_episode), RoleSettings())
                cap = with_harness(recipe, role.harness).harness.max_turn_tokens
                penalty = min(penalty, overlong_penalty(player_episode, cap, recipe.algorithm.overlong))
        return penalty

    def _rubric(self, episode: Episode) -> Sequence[str]:
        """The task's own criteria, or else the recipe's."""
        criteria = episode.task.data.get("rubric")
        if isinstance(criteria, str):  # a CSV file has one on each line
            criteria = [line.strip() for line in criteria.splitlines() if line.strip()]
        if criteria and isinstance(criteria, list | tuple):
            return [str(criterion) for criterion in criteria]
        return self.recipe.reward.rubric

    async def _process_rewards(self, episode: Episode) -> list[float]:
        if self.recipe.reward.process != JUDGE:
            return await self._call_rule("process", episode)
        draws = await self._ask_judge(episode, BY_PROGRESS)
        mean_ratings = map(fmean, zip(*draws, strict=True))
        return [2 * rating - 1 for rating in mean_ratings]  # from -1 to 1

    async def _raw_weights(self, episode: Episode) -> list[list[float]]:
        """One or more draws, each with a weight for every turn."""
        if self.recipe.reward.turn_weights == JUDGE:
            return await self._ask_judge(episode, BY_IMPORTANCE)
        weights = await self._call_rule("turn_weights", episode)
        if min(weights) < 0:
            raise RunError(f"reward.turn_weights gave {weights!r:.80}; give no weight below 0")
        return [weights]

    async def _ask_judge(
        self, episode: Episode, measure: str, criteria: Sequence[str] = ()
    ) -> list[list[float]]:
        """For each draw, a rating of each criterion, or else of each turn. The judge sees only actions."""
        assert self.judge
        actions = tuple(episode.actions)
        if not actions:
            return [[0.0] * len(criteria or episode.turns)]
        actions_only = replace(episode, turns=actions)
        draws = await rate(self.judge, actions_only, measure, criteria, self.recipe.reward.draws)
        if criteria:
            return draws
        return [_for_every_turn(ratings, episode.turns) for ratings in draws]

    async def _call_rule(self, key: str, episode: Episode) -> list[float]:
        """Call a user's rule as an environment is called: off the event loop, and with a deadline."""
        host = ThreadHost(lambda: self.rules[key])
        try:
            async with deadline(self.recipe.rollout.call_timeout):
                await host.open()
                returned = await host.call("__call__", episode)
        finally:
            await host.release()
        try:
            values = [float(value) for value in returned]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(episode.turns) or not all(map(math.isfinite, values)):
            raise RunError(
                f"reward.{key} gave {returned!r:.80}; give a list with a finite number for each turn"
            )
        return values


def overlong_penalty(episode: Episode, cap: int, share: float) -> float:
    """DAPO's soft length penalty: from 0 to -1, as the longest reply goes through the cap's last `share`."""
    if not share:
        return 0.0
    longest = max((len(turn.reply_ids) for turn in episode.actions), default=0)
    penalty = (cap - longest) / (share * cap) - 1
    return max(-1.0, min(0.0, penalty))


def turn_weights(draws: Sequence[Sequence[float]], tokens: Sequence[int]) -> list[float]:
    """Scale each draw of turn weights to a mean of 1 over the tokens, and average the draws.

    So the weights move credit among an episode's turns, and leave its total as it is. Faraday does the same.
    """

    def normalised(weights: Sequence[float]) -> list[float]:
        total = sum(weight * count for weight, count in zip(weights, tokens, strict=True))
        if not total:
            return [1.0] * len(weights)
        return [weight * sum(tokens) / total for weight in weights]

    return [fmean(of_turn) for of_turn in zip(*map(normalised, draws), strict=True)]


def _for_every_turn(action_ratings: Sequence[float], turns: Sequence[Turn]) -> list[float]:
    """The ratings of the actions, with their mean for each turn that is no action."""
    remaining = iter(action_ratings)
    return [next(remaining) if turn.purpose == "action" else fmean(action_ratings) for turn in turns]
