"""Watching the model play development tasks, with and without layers."""

import functools
import itertools
import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sapwood.chat.calls import HermesFormat, as_reply
from sapwood.config.layers import LayerSettings
from sapwood.core.background import gather
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Episode
from sapwood.core.finding import Finding
from sapwood.core.task import Task
from sapwood.doctor.diagnosis import examine, run_stats_of
from sapwood.envs.layers.stack import LayeredTask, LayerStack
from sapwood.envs.live import Outage
from sapwood.eval.evaluator import play_watched
from sapwood.evolve.experiments.arms import scoring_split
from sapwood.evolve.experiments.harness_failures import play_with_penalty
from sapwood.harness.parts.guards import GuardStop
from sapwood.logs.episodes import read_episodes
from sapwood.logs.records import Log
from sapwood.rollout.context_distillation import replay_valid_actions
from sapwood.rollout.task_order import RolloutRequest, TaskDataset, evaluation_requests
from sapwood.runs.archive import FewShotExample
from sapwood.runs.records import episode_lines
from sapwood.runtime.agent import Agent
from sapwood.runtime.answers import with_answers
from sapwood.runtime.context import RunContext

TRIES = 8  # at each task
MAX_WORKED = 4000  # characters of an example


class OutOfRollouts(Exception):
    pass


class Probe:
    def __init__(self, agent: Agent, seed: int, allowance: int) -> None:
        self._agent, self._run, self._allowance = agent, agent.run, allowance
        self._seeds = (derive_seed(seed, draw) for draw in itertools.count())  # every play is a fresh one

    @property
    def rollouts(self) -> int:
        return self._agent.runner.episodes_played

    def survey(self, datasets: Sequence[TaskDataset], tries: int, *, is_edited: bool) -> list[Episode]:
        """That nothing can be scored stops the search, unless an edit of its own is to blame."""
        recipe, rng = self._run.recipe, random.Random(next(self._seeds))
        drawn = [
            replace(d, tasks=rng.sample(d.tasks, min(len(d.tasks), recipe.evolve.tasks))) for d in datasets
        ]
        plan = self._plan(drawn, tries)
        temperature = recipe.rollout.temperature
        if is_edited:
            return play_with_penalty(self._agent, plan, temperature)
        return play_watched(self._agent, plan, temperature)

    def worked(self, episodes: Sequence[Episode]) -> list[FewShotExample]:
        """The successes among them, played again so as to have the environment's own words."""
        return list(filter(None, self._run.wait(gather(self._worked(e) for e in episodes if e.solved))))

    def play(self, label: str, layers: Sequence[LayerSettings], tasks: Sequence[Task]) -> list[Episode]:
        """With these layers alone, each of them in every episode."""
        always = tuple(layer.model_copy(update={"share": 1.0, "since": 1, "until": None}) for layer in layers)
        recipe = self._run.recipe.model_copy(update={"layers": always})
        stack = replace(self._run, recipe=recipe).stacks.get(label)
        plan = [
            replace(one, wrap_env=functools.partial(self._layered, stack, one) if stack else None)
            for one in self._plan([TaskDataset(tasks, label)])
        ]
        return self._agent.play(plan, recipe.rollout.temperature)

    def findings(self, episodes: Sequence[Episode]) -> list[Finding]:
        """The doctor reads logs, so it is given one."""
        with tempfile.TemporaryDirectory() as folder:
            path, notes = Path(folder, "dev.jsonl"), Counter[str]()
            path.write_text("".join(episode_lines(with_answers(self._run, episodes))), encoding="utf-8")
            read = functools.partial(read_episodes, path, notes)
            log = Log(path, "sapwood", (), read, notes, recipe=self._run.recipe.flat())
            return [
                finding
                for finding in examine(log, run_stats_of(log)).findings
                if finding.severity != "info" or finding.id == "all_pass_groups"
            ]

    async def _worked(self, episode: Episode) -> FewShotExample | None:
        harness = self._agent.harnesses[episode.env]
        played = await replay_valid_actions(episode, harness, self._run.pools[episode.env])
        seen = ["\n".join(m.text for m in played.opening if m.speaker != "system")]
        seen += ["\n".join(exchange.results) for exchange in played.exchanges[:-1]]
        replies = [
            as_reply(one.move, HermesFormat(()) if harness.prompt.schemas else harness.prompt.call_format)
            for one in played.exchanges
        ]
        if not (played.solved and replies) or sum(map(len, [*seen, *replies])) > MAX_WORKED:
            return None
        try:
            seen = [await harness.guards.filter_input(text) for text in seen]
        except (GuardStop, Outage):
            return None
        return tuple(itertools.chain(*zip(seen, replies, strict=True)))

    def _plan(self, datasets: Sequence[TaskDataset], tries: int = TRIES) -> list[RolloutRequest]:
        plan = evaluation_requests(datasets, seed=next(self._seeds), samples=tries)
        if self.rollouts + len(plan) > self._allowance:
            raise OutOfRollouts
        return plan

    def _layered(self, stack: LayerStack, one: RolloutRequest, _: LayeredTask) -> LayeredTask:
        return stack.wrap(
            one.task, one.group_id, 1, one.seed, self._agent.harnesses[one.env].exchange_messages
        )


def development_decks(run: RunContext) -> list[TaskDataset]:
    """Tasks that neither the gate nor the test scores: dev ones, or training ones if those are."""
    is_free = "dev" not in (scoring_split(run), run.recipe.eval.split)
    return run.datasets(
        "dev" if is_free and all(dataset.tasks for dataset in run.datasets("dev")) else "train"
    )
