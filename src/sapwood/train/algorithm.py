"""A stage's algorithm, put together from its pieces and checked before any model loads."""

import functools
import inspect
import logging
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sapwood.config.algorithms import AlgorithmSettings
from sapwood.config.base import is_user_code
from sapwood.config.stages import Stage, stages_of
from sapwood.core.episode import Credited, Episode, Group
from sapwood.core.errors import InputError
from sapwood.core.metrics import Metrics
from sapwood.credit import CREDITS
from sapwood.credit.gae import Estimates
from sapwood.envs.files.conversations import examples_digest
from sapwood.learn.losses import LOSSES, TOKENWISE, UNCORRECTED, Objective, Tokens
from sapwood.rollout.plans import PLANS
from sapwood.rollout.shaping import RewardShaper
from sapwood.rollout.table import Table
from sapwood.rollout.transitions import AUXILIARIES, Exercise
from sapwood.runtime.context import RunContext
from sapwood.train.exports import check_exports
from sapwood.train.pieces import Piece
from sapwood.train.preflight import (
    check_cast,
    check_environments,
    check_splits,
    checked_examples,
    name_idle_options,
)

log = logging.getLogger(__name__)

_OPTIONS = frozenset(AlgorithmSettings.model_fields)
ANNOTATIONS = ("values", "progress")


class Algorithm:
    def __init__(self, stage: Stage, run: RunContext) -> None:
        self.stage, self.settings = stage, (settings := stage.recipe.algorithm)
        groups_for_credit = {*_OPTIONS, *ANNOTATIONS, "channel_weights", "metrics"}
        self._plan = Piece("algorithm.plan", settings.plan, PLANS, _OPTIONS)
        self._credit = Piece("algorithm.credit", settings.credit, CREDITS, groups_for_credit)
        self._loss = Piece("algorithm.loss", settings.loss, LOSSES, {*_OPTIONS, "reference"})
        self._pieces = [self._plan, self._credit, self._loss]
        if settings.auxiliary:
            self._pieces.append(
                Piece("algorithm.auxiliary", settings.auxiliary, AUXILIARIES, {*_OPTIONS, "rng"})
            )
        self.reads = set[str]().union(*(piece.reads for piece in self._pieces))
        self._rules = {
            key: Piece(f"reward.{key}", name, {}, ())
            for key in ("process", "turn_weights")
            if is_user_code(name := getattr(stage.recipe.reward, key))
        }
        self.shaper = RewardShaper(stage.recipe, {key: rule.function for key, rule in self._rules.items()})
        self.options: dict[str, Any] = dict(settings)
        envs = {"": run.recipe.env} | run.recipe.env.members  # served episodes are of no member
        self.options["channel_weights"] = {label: env.channels for label, env in envs.items()}
        has_critic = bool(self.reads & set(ANNOTATIONS))
        check_cast(settings, run, has_critic=has_critic)
        if settings.demonstrations and "demonstrations" in self.reads:
            self.options["demonstrations"] = checked_examples(settings, run)
        check_environments(settings, run)
        name_idle_options(stage, self.reads, has_critic=has_critic)
        if self.streams and "tasks_per_step" not in self._plan.reads:
            raise InputError(
                f"With algorithm.staleness, a plan is called for one task at a time. "
                f"Give {settings.plan} the parameter tasks_per_step, or set algorithm.staleness=0.",
                "algorithm",
            )

    @property
    def streams(self) -> bool:
        """Whether play goes on through updates."""
        return bool(self.settings.staleness) and self.settings.plan != "demonstrations"

    async def plan(self, table: Table, **changes: Any) -> list[Group]:
        with self._plan.blamed():
            if not inspect.isawaitable(planning := self._plan(table, self.options | changes)):
                raise self._plan.fault("is not async. Write `async def`")
            groups = self._listed(self._plan, await planning, Group)
        if not table.episodes:
            raise self._plan.fault("played no episode. Use table.play")
        return groups

    def credit(
        self, groups: Sequence[Group], estimates: Mapping[str, Estimates], figures: Metrics
    ) -> list[Credited]:
        noted: dict[str, Any] = {}
        with self._credit.blamed():
            given = self._credit(groups, {**self.options, **estimates, "metrics": noted})
            batch = self._listed(self._credit, given, Credited)
            figures.update({str(key): float(value) for key, value in noted.items()})
        for entry in batch:
            try:
                finite = all(map(math.isfinite, entry.token_advantages))
            except (TypeError, ValueError):
                finite = False
            if not finite:
                raise self._credit.fault(
                    f"gave episode {entry.episode.id} the advantage {entry.advantage!r:.80}. Give one finite "
                    f"number, or one for each of its {entry.episode.sampled_tokens} sampled tokens"
                )
            if len(entry.returns) not in (0, entry.episode.sampled_tokens):
                raise self._credit.fault("must give one of `returns` for each sampled token, or none")
        return batch

    @property
    def objective(self) -> Objective:
        def loss(tokens: Tokens, **reference: Any) -> Any:
            with self._loss.blamed():
                losses = self._loss(tokens, {**self.options, **reference})
            if getattr(losses, "shape", None) != tokens.advantages.shape or not losses.requires_grad:
                raise self._loss.fault("must give a tensor with a loss for each token, from learner_logprobs")
            return losses

        settings, importance = self.settings, self.settings.importance
        if importance == "auto":
            differs = self.streams or self.stage.recipe.sampler.server
            importance = "token" if differs and settings.loss not in UNCORRECTED else "none"
        tokenwise = settings.loss in TOKENWISE and importance != "sequence"
        return Objective(
            loss, settings.kl, "reference" in self.reads, tokenwise, importance, settings.importance_cap
        )

    def exercises(self, episodes: Sequence[Episode], rng: random.Random) -> list[Exercise]:
        """For the auxiliary objective."""
        with (piece := self._pieces[-1]).blamed():
            return self._listed(piece, piece(episodes, {**self.options, "rng": rng}), Exercise)

    @property
    def digests(self) -> list[str]:
        return [piece.digest for piece in (*self._pieces, *self._rules.values())]

    @functools.cached_property
    def file_digest(self) -> str | None:
        """Of the demonstrations, if they come from a file."""
        if not isinstance(examples := self.options["demonstrations"], list):
            return None
        return examples_digest(examples)

    def state(self) -> dict[str, Any]:
        return {piece.key: state for piece in self._pieces if (state := piece.state()) is not None}

    def restore(self, state: Mapping[str, Any]) -> None:
        for piece in self._pieces:
            piece.restore(state.get(piece.key))

    @staticmethod
    def _listed(piece: Piece, given: Any, kind: type) -> list[Any]:
        listed = list(given) if isinstance(given, Iterable) else [given]
        for entry in listed:
            if not isinstance(entry, kind):
                raise piece.fault(f"gave {entry!r:.60}. Return or yield {kind.__name__} objects")
        return listed


def checked_algorithms(run: RunContext) -> list[Algorithm]:
    """One for each stage that has steps."""
    recipe = run.recipe
    if recipe.model.url:
        raise InputError("A model behind model.url can be evaluated, but not trained. Name a local one.")
    check_exports(recipe.export)
    check_splits(run)
    for stage in (stages := stages_of(recipe))[:-1]:
        if not stage.steps:
            label = stage.recipe.algorithm.label
            log.warning("Stage %d (%s) gets none of the %d steps.", stage.index, label, recipe.steps)
    return [Algorithm(stage, run) for stage in stages if stage.steps]


def has_critic(algorithms: Sequence[Algorithm]) -> bool:
    return any(algorithm.reads & set(ANNOTATIONS) for algorithm in algorithms)
