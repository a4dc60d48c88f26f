"""The processor time of a turn outside the model, early and late in a long episode."""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.random_models import save_random_model
from benchmarks.step_time.envs import sample_texts
from benchmarks.step_time.workloads import audit
from sapwood.algorithms.method import methods_of
from sapwood.core.sampling import Request, Sample
from sapwood.model.network import Network
from sapwood.model.sampler import LocalSampler
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.tiny_cache import starting_policy
from sapwood.train.state import TrainState

TURNS = 311
EARLY = slice(5, 15)  # around turn 10
LATE = slice(295, 305)
EPISODES = 3
_EACH_MESSAGE = "{% for message in messages %}<|{{ message.role }}|>CONTENT<|end|>{% endfor %}<|assistant|>"
TEMPLATES = {
    "plain": _EACH_MESSAGE.replace("CONTENT", "{{ message.content }}"),
    "dropping reasoning": _EACH_MESSAGE.replace("CONTENT", "{{ message.content.rpartition('</think>')[2] }}")
    + "<think>\n",
}


def turn_cost() -> dict[str, Any]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # so that the model's time is that of one thread, and can be taken out
    try:
        by_template = {name: _milliseconds(template) for name, template in TEMPLATES.items()}
    finally:
        torch.set_num_threads(threads)
    growth = max(row["turn_300"] / row["turn_10"] for row in by_template.values())
    return {"turn_cost_growth": growth, "turn_ms": by_template}


def _milliseconds(template: str) -> dict[str, float]:
    in_model = 0.0
    clocks = []  # at each request, without the model's time
    context_tokens = 0

    def run_pass(*arguments: Any, plain: Any = Network.run_pass) -> torch.Tensor:
        nonlocal in_model
        started = time.thread_time()
        hidden = plain(*arguments)
        in_model += time.thread_time() - started
        return hidden

    async def sample(sampler: LocalSampler, request: Request, plain: Any = LocalSampler.sample) -> Sample:
        nonlocal context_tokens
        context_tokens = len(request.context)
        clocks.append(time.process_time() - in_model)
        return await plain(sampler, request)

    workload = audit(tools=2, turns=TURNS, rows=5, reply_tokens=2, tasks=1, group_size=1)
    changes = {"algorithm.name": "reinforce", "rollout.isolation": "thread"}
    with tempfile.TemporaryDirectory() as scratch:
        recipe = workload.recipe(
            save_random_model(Path(scratch), "toy", sample_texts(), template), 1, changes
        )
        with open_run(recipe) as run:
            agent = LocalAgent(run, starting_policy(run, recipe.model))
            state = TrainState(agent, methods_of(recipe), run.datasets("train"))
            with (
                mock.patch.object(Network, "run_pass", run_pass),
                mock.patch.object(LocalSampler, "sample", sample),
            ):
                for step in range(1, EPISODES + 1):
                    state.collect_rollouts(step)
    turns = 1000 * np.diff(np.reshape(clocks, (EPISODES, TURNS)))
    return {
        "turn_10": median(turns[:, EARLY].flat),
        "turn_300": median(turns[:, LATE].flat),
        "last_context_tokens": context_tokens,
    }
