"""Sampling only among the allowed actions."""

import math
from collections import Counter

import pytest
import torch
import transformers

from sapwood import InputError
from sapwood.config.models import ModelSettings
from sapwood.model.policy import load_policy
from sapwood.runs.records import read_episodes
from sapwood.train import evaluate, train
from tests.support.chat import ENVS
from tests.support.models import gradient_of, relative_error
from tests.support.runs import metrics_of

MENU = {"env.name": f"{ENVS}:Menu", "harness.allowed_actions": True, "harness.max_turn_tokens": 20}


@pytest.fixture
def episodes(recipe, tmp_path):
    sampling = {"harness.max_turns": 1, "eval": {"tasks": 1, "samples": 400, "temperature": 3}}
    evaluate(recipe, overrides=MENU | sampling, out=tmp_path / "out")
    return read_episodes(tmp_path / "out" / "episodes" / "model.jsonl")


def test_replies_come_as_often_as_their_recorded_probabilities_say(episodes):
    counts = Counter(episode.turns[0].reply for episode in episodes)
    odds = {episode.turns[0].reply: math.exp(sum(episode.rows()[0].sampler_logprobs)) for episode in episodes}
    assert set(counts) == {"hello", "hello there", "hello there again", "done"}
    assert 0.99 < sum(odds.values()) < 1.0001
    assert all(abs(counts[reply] - 400 * p) < 4 * math.sqrt(400 * p) for reply, p in odds.items())


def test_the_learner_renormalises_as_the_plain_way_does(episodes, toy_model):
    rows = list({episode.turns[0].reply: episode.rows()[0] for episode in episodes}.values())
    rows[0].allowed_ids.clear()  # a row without limits may share the pass
    plain = transformers.AutoModelForCausalLM.from_pretrained(toy_model)
    expected = []
    for row in rows:
        logits = plain(torch.tensor([row.ids])).logits[0] / 0.7
        for position in row.sampled:
            among = list(row.allowed_ids.get(position, range(logits.shape[1])))
            expected.append(logits[position - 1, among].log_softmax(0)[among.index(row.ids[position])])
    policy = load_policy(ModelSettings(name=str(toy_model), device="cpu"))
    policy.clear_gradients()
    ours, _ = policy.network.logprobs(rows, 0.7)
    for logprobs in (ours, torch.stack(expected)):
        (logprobs * torch.arange(1, len(ours) + 1)).sum().backward()
    assert relative_error(ours, torch.stack(expected)) < 1e-5
    assert relative_error(gradient_of(policy.network.model), gradient_of(plain)) < 1e-4


@pytest.mark.parametrize("layout", ["auto", "flat"])
def test_sampler_and_learner_agree_in_training(recipe, tmp_path, layout):
    train(recipe, overrides=MENU | {"model.layout": layout, "rollout.temperature": 1.5}, out=tmp_path / "run")
    gaps = [line["logprob_gap/max"] for line in metrics_of(tmp_path / "run") if line["grad_norm"]]
    assert gaps and max(gaps) < 1e-3


def test_an_environment_that_lists_no_actions_is_refused(recipe, tmp_path):
    with pytest.raises(InputError, match="does not list its actions"):
        train(recipe, overrides={"harness.allowed_actions": True}, out=tmp_path / "run")
