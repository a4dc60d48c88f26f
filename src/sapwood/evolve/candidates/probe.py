"""Playing development tasks, with and without layers, to gather a round's evidence."""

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
from sapwood.evolve.budget import SAMPLES_PER_TASK, OutOfRollouts
from sapwood.evolve.experiments.eval_set import scoring_split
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

MAX_EXAMPLE_CHARACTERS = 4000

_IN_EVERY_EPISODE = {"share": 1.0, "since": 1, "until": None}


class AgentProbe:
    """Plays an agent on development tasks. It raises `OutOfRollouts` rather than pass its `allowance`."""

    def __init__(self, agent: Agent, seed: int, allowance: int) -> None:
        self._agent = agent
        self._run = agent.run
        self._allowance = allowance
        # Each batch has a new seed, so that a screening does not repeat the luck of the diagnosis.
        self._seeds = (derive_seed(seed, number) for number in itertools.count())

    @property
    def rollouts(self) -> int:
        return self._agent.runner.episodes_played

    def play_sample(self, datasets: Sequence[TaskDataset], samples: int, *, is_edited: bool) -> list[Episode]:
        """Play `evolve.tasks` tasks of each dataset, `samples` times each.

        If nothing can be scored the search stops, unless the harness `is_edited` and is itself to blame.
        """
        recipe = self._run.recipe
        rng = random.Random(next(self._seeds))
        subsets = []
        for dataset in datasets:
            count = min(len(dataset.tasks), recipe.evolve.tasks)
            subsets.append(replace(dataset, tasks=rng.sample(dataset.tasks, count)))
        requests = self._requests(subsets, samples)
        play = play_with_penalty if is_edited else play_watched
        return play(self._agent, requests, recipe.rollout.temperature)

    def play_with_layers(
        self, env_label: str, layers: Sequence[LayerSettings], tasks: Sequence[Task]
    ) -> list[Episode]:
        """Play the tasks with these layers alone, each of them in every episode."""
        always_on = tuple(layer.model_copy(update=_IN_EVERY_EPISODE) for layer in layers)
        recipe = self._run.recipe.model_copy(update={"layers": always_on})
        stack = replace(self._run, recipe=recipe).stacks.get(env_label)
        requests = self._requests([TaskDataset(tasks, env_label)], SAMPLES_PER_TASK)
        if stack:
            requests = [
                replace(request, wrap_env=functools.partial(self._wrap, stack, request))
                for request in requests
            ]
        return self._agent.play(requests, recipe.rollout.temperature)

    def findings(self, episodes: Sequence[Episode]) -> list[Finding]:
        """Have the doctor examine the episodes. It reads logs, so they are written to a temporary one."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "dev.jsonl")
            path.write_text("".join(episode_lines(with_answers(self._run, episodes))), encoding="utf-8")
            notes = Counter[str]()
            read = functools.partial(read_episodes, path, notes)
            log = Log(path, "sapwood", (), read, notes, recipe=self._run.recipe.flat())
            findings = examine(log, run_stats_of(log)).findings
        # Tasks that are always solved are no fault, but harder layers can make use of them.
        return [
            finding for finding in findings if finding.severity != "info" or finding.id == "all_pass_groups"
        ]

    def few_shot_examples(self, episodes: Sequence[Episode]) -> list[FewShotExample]:
        """Turn the successes among the episodes into examples for `harness.worked`."""
        replays = gather(self._as_example(episode) for episode in episodes if episode.solved)
        return [example for example in self._run.wait(replays) if example]

    async def _as_example(self, episode: Episode) -> FewShotExample | None:
        # A replay leaves out the mistakes, and gives the environment's words without the harness's edits.
        harness = self._agent.harnesses[episode.env]
        replay = await replay_valid_actions(episode, harness, self._run.pools[episode.env])
        opening = "\n".join(message.text for message in replay.opening if message.speaker != "system")
        # An example ends with the last reply, so the result of that is left out.
        observations = [opening, *("\n".join(exchange.results) for exchange in replay.exchanges[:-1])]
        call_format = HermesFormat(()) if harness.prompt.schemas else harness.prompt.call_format
        replies = [as_reply(exchange.move, call_format) for exchange in replay.exchanges]

        length = sum(map(len, [*observations, *replies]))
        if not replay.solved or not replies or length > MAX_EXAMPLE_CHARACTERS:
            return None
        try:  # what a guard hides from the model must not reach it through an example
            observations = [await harness.guards.filter_input(text) for text in observations]
        except (GuardStop, Outage):
            return None
        # `harness.worked` takes observations and replies in turn.
        return tuple(itertools.chain.from_iterable(zip(observations, replies, strict=True)))

    def _requests(self, datasets: Sequence[TaskDataset], samples: int) -> list[RolloutRequest]:
        requests = evaluation_requests(datasets, seed=next(self._seeds), samples=samples)
        if self.rollouts + len(requests) > self._allowance:
            raise OutOfRollouts
        return requests

    def _wrap(self, stack: LayerStack, request: RolloutRequest, _: LayeredTask) -> LayeredTask:
        """Put the stack around a request's task, in the place of the recipe's own layers."""
        harness = self._agent.harnesses[request.env]
        return stack.wrap(request.task, request.group_id, 1, request.seed, harness.exchange_messages)


def development_datasets(run: RunContext) -> list[TaskDataset]:
    """Return the tasks that a proposer may see: the dev split, or training tasks if that one is scored."""
    is_dev_scored = "dev" in (scoring_split(run), run.recipe.eval.split)
    if not is_dev_scored and all(dataset.tasks for dataset in run.datasets("dev")):
        return run.datasets("dev")
    return run.datasets("train")
