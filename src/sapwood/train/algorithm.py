"""A stage's algorithm, put together from its pieces and checked before any model loads."""

import inspect
import logging
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sapwood.core.digest import digest
from sapwood.core.env import Env
from sapwood.core.episode import Credited, Episode, Group
from sapwood.core.errors import InputError
from sapwood.credit import CREDITS
from sapwood.credit.gae import Estimates
from sapwood.envs.files.conversations import Example, read_examples
from sapwood.learn.losses import LOSSES, TOKENWISE, Objective, Tokens
from sapwood.recipes.algorithms import AlgorithmSettings, CriticSettings
from sapwood.recipes.base import is_user_code
from sapwood.recipes.stages import Stage
from sapwood.rollout.dictation import misfit
from sapwood.rollout.plans import FORKING, PLANS
from sapwood.rollout.shaping import Shaper
from sapwood.rollout.table import Table
from sapwood.rollout.transitions import AUXILIARIES, Exercise
from sapwood.train.pieces import Piece
from sapwood.train.progress import Metrics
from sapwood.train.venue import Venue

log = logging.getLogger(__name__)

_OPTIONS = frozenset(AlgorithmSettings.model_fields)
_READ_BY_THE_LOOP = frozenset(
    "name plan credit loss auxiliary tasks_per_step group_size truncated aggregation kl epochs minibatches "
    "overlong shuffle_rewards".split()
)
ANNOTATIONS = ("values", "progress")


class Algorithm:
    def __init__(self, stage: Stage, venue: Venue) -> None:
        self.stage, self.settings = stage, (settings := stage.recipe.algorithm)
        for_credit = {*_OPTIONS, *ANNOTATIONS, "channel_weights", "metrics"}
        self._plan = Piece("algorithm.plan", settings.plan, PLANS, _OPTIONS)
        self._credit = Piece("algorithm.credit", settings.credit, CREDITS, for_credit)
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
        self.shaper = Shaper(stage.recipe, {key: rule.function for key, rule in self._rules.items()})
        self.options: dict[str, Any] = dict(settings)
        self.options["channel_weights"] = {label: m.channels for label, m in venue.recipe.env.members.items()}
        if settings.demonstrations and "demonstrations" in self.reads:
            self.options["demonstrations"] = self._read_file(settings.demonstrations, venue)
        self._check_environments(venue)
        self._name_idle_options()

    async def plan(self, table: Table) -> list[Group]:
        with self._plan.blamed():
            if not inspect.isawaitable(planning := self._plan(table, self.options)):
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

        return Objective(loss, self.settings.kl, "reference" in self.reads, self._loss.name in TOKENWISE)

    def exercises(self, episodes: Sequence[Episode], rng: random.Random) -> list[Exercise]:
        """For the auxiliary objective."""
        with (piece := self._pieces[-1]).blamed():
            return self._listed(piece, piece(episodes, {**self.options, "rng": rng}), Exercise)

    @property
    def digests(self) -> list[str]:
        return [piece.digest for piece in (*self._pieces, *self._rules.values())]

    @property
    def file_digest(self) -> str | None:
        """Of the demonstrations, if they come from a file."""
        examples = self.options["demonstrations"]
        return (
            digest([(e.chosen, e.rejected, e.tools) for e in examples])
            if isinstance(examples, list)
            else None
        )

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

    def _read_file(self, path: str, venue: Venue) -> list[Example]:
        examples, envs = read_examples(path), {arena.label: arena.tasks.env for arena in venue.arenas}
        for example in examples:
            tools = envs.get(example.env, venue.arenas[0].tasks.env).tools
            if self.settings.credit == "pairs" and not example.rejected:
                problem: str | None = "is no pair. Give `chosen` and `rejected`."
            elif example.held_out:
                problem = "solves a held-out task. Make demonstrations with eval.split=train."
            else:
                problem = misfit(example, tools)
            if problem:
                raise InputError(f"{path}: {example.place} {problem}", "tasks")
        return examples

    def _check_environments(self, venue: Venue) -> None:
        plan = self.settings.plan
        needs_references = plan == "expert" or (plan == "demonstrations" and not self.settings.demonstrations)
        for arena in venue.arenas:
            env, name = arena.tasks.env, arena.tasks.source.settings.name
            if needs_references and not arena.tasks.has_references():
                raise InputError(
                    f"{self.settings.name} learns from reference solutions, and {name} has none. "
                    "Define reference(task), or use sft with a file in algorithm.demonstrations.",
                    "tasks",
                )
            if plan in FORKING and type(env).snapshot is Env.snapshot:
                for tool in filter(lambda tool: tool.irreversible, env.tools):
                    raise InputError(
                        f"Forking {name} would replay its irreversible tool {tool.name}. "
                        "Define snapshot() and restore(), or choose an algorithm that does not fork.",
                        "state",
                    )

    def _name_idle_options(self) -> None:
        settings = self.settings
        read = self.reads | _READ_BY_THE_LOOP
        read |= {"auxiliary_every", "auxiliary_weight"} if settings.auxiliary else set()
        recipe = self.stage.recipe
        if (
            recipe.critic != CriticSettings()
            and not read & set(ANNOTATIONS)
            and len(self.stage.steps) == recipe.steps
        ):
            log.warning("[critic] has no effect, as the credit rule %s uses none.", settings.credit)
        preset = AlgorithmSettings(name=settings.name)
        for key in sorted(_OPTIONS - read):
            if getattr(settings, key) != getattr(preset, key):
                log.warning(
                    "algorithm.%s has no effect with the plan %s, the credit rule %s and the loss %s.",
                    *(key, settings.plan, settings.credit, settings.loss),
                )
