"""Watching the model play development tasks, with and without layers."""

import contextlib
import functools
import itertools
import random
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sapwood.core.digest import derive_seed
from sapwood.core.episode import Episode
from sapwood.core.finding import Finding
from sapwood.core.task import Task
from sapwood.doctor.diagnosis import chart_of, examine
from sapwood.envs.layers.stack import Layered, Stack
from sapwood.evolve.arms import scoring_split
from sapwood.evolve.trial import Origin
from sapwood.logs.episodes import read_episodes
from sapwood.logs.records import Log
from sapwood.recipes.layers import LayerSettings
from sapwood.rollout.dealing import Assignment, Deck, evaluation_plan
from sapwood.runs.records import episode_lines
from sapwood.train.agent import Agent, open_agent
from sapwood.train.evaluator import play_watched
from sapwood.train.venue import Venue

TRIES = 8  # at each task


class OutOfRollouts(Exception):
    pass


class Probe:
    def __init__(self, agent: Agent, seed: int, allowance: int) -> None:
        self._agent, self._venue, self._allowance = agent, agent.venue, allowance
        self._seeds = (derive_seed(seed, draw) for draw in itertools.count())  # every play is a fresh one

    @property
    def rollouts(self) -> int:
        return self._agent.runner.played

    def survey(self) -> list[Episode]:
        """Of tasks that are never scored: dev ones, or training ones if those are."""
        venue, rng = self._venue, random.Random(next(self._seeds))
        has_dev = "dev" not in (scoring_split(venue), venue.recipe.eval.split) and all(
            deck.tasks for deck in venue.decks("dev")
        )
        decks = [
            replace(deck, tasks=rng.sample(deck.tasks, min(len(deck.tasks), venue.recipe.evolve.tasks)))
            for deck in venue.decks("dev" if has_dev else "train")
        ]
        return play_watched(self._agent, self._plan(decks), venue.recipe.rollout.temperature, [])

    def play(self, label: str, layers: Sequence[LayerSettings], tasks: Sequence[Task]) -> list[Episode]:
        """With these layers alone, each of them in every episode."""
        always = tuple(layer.model_copy(update={"share": 1.0, "since": 1, "until": None}) for layer in layers)
        recipe = self._venue.recipe.model_copy(update={"layers": always})
        stack = replace(self._venue, recipe=recipe).stacks.get(label)
        plan = [
            replace(one, amend=functools.partial(self._layered, stack, one) if stack else None)
            for one in self._plan([Deck(tasks, label)])
        ]
        return self._agent.play(plan, recipe.rollout.temperature)

    def findings(self, episodes: Sequence[Episode]) -> list[Finding]:
        """The doctor reads logs, so it is given one."""
        with tempfile.TemporaryDirectory() as folder:
            path, notes = Path(folder, "dev.jsonl"), Counter[str]()
            path.write_text("".join(episode_lines(self._venue.with_answers(episodes))), encoding="utf-8")
            read = functools.partial(read_episodes, path, notes)
            log = Log(path, "sapwood", (), read, notes, recipe=self._venue.recipe.flat())
            return [
                finding
                for finding in examine(log, chart_of(log)).findings
                if finding.severity != "info" or finding.id == "all_pass_groups"
            ]

    def _plan(self, decks: Sequence[Deck]) -> list[Assignment]:
        plan = evaluation_plan(decks, seed=next(self._seeds), samples=TRIES)
        if self.rollouts + len(plan) > self._allowance:
            raise OutOfRollouts
        return plan

    def _layered(self, stack: Stack, one: Assignment, _: Layered) -> Layered:
        return stack.around(one.task, one.group_id, 1, one.seed, self._agent.harnesses[one.env].tell)


@contextlib.contextmanager
def agent_at(origin: Origin, venue: Venue) -> Iterator[Agent]:
    if not origin.checkpoint:
        with open_agent(venue, venue.recipe.model) as agent:
            yield agent
        return
    from sapwood.train.forking import fork  # these load torch
    from sapwood.train.local_agent import LocalAgent

    no_steps = range(origin.step + 1, origin.step + 1)
    yield LocalAgent(venue, fork(venue, no_steps, origin.checkpoint, origin.pool).policy)
