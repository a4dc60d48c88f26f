"""The in-process sampler, against the model's own forward pass and its own `generate`."""

import asyncio
import math
import random
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from sapwood import RunError
from sapwood.config.settings import LearnerSettings
from sapwood.learn.learner import Learner
from sapwood.model.jobs import SamplingJob
from sapwood.model.sampler import LocalSampler
from sapwood.model.token_sampling import draw
from tests.support.models import (
    ARCHITECTURES,
    VOCABULARY,
    plain_logprobs,
    plain_model,
    policy_of,
    random_rows,
    serve,
)
from tests.support.sampling import PROMPT, ask, converse, request


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", ["auto", "blocks"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampler_learner_and_the_plain_model_agree(architecture, layout, device):
    policy = policy_of(architecture, device=device, dtype="float32", layout=layout)
    plain = plain_model(architecture)
    for temperature in (1.0, 0.7):
        rows = converse(LocalSampler(policy), temperature=temperature)
        sampled = torch.tensor([logprob for row in rows for logprob in row.sampler_logprobs])
        assert (sampled - policy.network.logprobs(rows, temperature)[0].cpu()).abs().max() < 1e-3
        expected = torch.cat([plain_logprobs(plain, row, temperature) for row in rows])
        assert (sampled - expected).abs().max() < 1e-3


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2", "qwen3_5", "olmo_hybrid"])
def test_greedy_sampling_equals_generate(architecture):
    (sample,) = ask(LocalSampler(policy_of(architecture)), request(max_tokens=12, temperature=0))
    plain = plain_model(architecture).generate(torch.tensor([PROMPT]), max_new_tokens=12, eos_token_id=None)
    assert list(sample.ids) == plain[0, len(PROMPT) :].tolist()


def test_draws_follow_the_models_distribution():
    draws = 4000
    samples = ask(
        LocalSampler(policy_of()), *(request(max_tokens=1, temperature=0.7, seed=n) for n in range(draws))
    )
    counts = Counter(sample.ids[0] for sample in samples)
    likeliest = (plain_model("llama")(torch.tensor([PROMPT])).logits[0, -1] / 0.7).softmax(-1).topk(20)
    seen = [counts[token] for token in likeliest.indices.tolist()]
    expected = (draws * likeliest.values).tolist()
    assert chisquare([*seen, draws - sum(seen)], [*expected, draws - sum(expected)]).pvalue > 0.001


def drawn_from(logits, draws):
    jobs = [SamplingJob(request(max_tokens=1, seed=seed)) for seed in range(draws)]
    draw(logits[None], [0] * draws, jobs, 0)
    return [job.ids[0] for job in jobs]


def test_rounding_in_the_logits_changes_no_draw_even_among_rare_tokens():
    logits = torch.randn(50_000, generator=torch.Generator().manual_seed(0))
    logits[0] = 11  # about half of the probability
    rounded = logits.clone()
    rounded[0] += 1e-4
    assert drawn_from(rounded, 300) == drawn_from(logits, 300)


@pytest.mark.parametrize("vocabulary", [3, 16, 17, 1000])
def test_every_possible_token_is_drawn_and_no_other(vocabulary):
    logits = torch.full([vocabulary], -math.inf)
    possible = [1, vocabulary - 1]
    logits[possible] = 0
    assert set(drawn_from(logits, 200)) == set(possible)


def test_each_token_is_computed_once_across_episodes_and_turns():
    sampler = LocalSampler(policy_of())
    rows = converse(sampler)
    needed = {tuple(row.ids[:end]) for row in rows for end in range(1, row.sampled[-1] + 1)}
    assert sampler.usage.computed_tokens == len(needed)


@pytest.mark.parametrize("layout", ["auto", "flat"])
def test_neither_arrival_order_nor_the_batch_changes_an_episodes_draws(layout):
    sampler = LocalSampler(policy_of(layout=layout))
    rng = random.Random(0)
    expected = [row.ids for row in converse(LocalSampler(policy_of()))]
    assert [row.ids for row in converse(sampler, delay=lambda: rng.uniform(0, 0.03))] == expected
    assert [row.ids for row in converse(sampler, episodes=2)] == expected[:2]


def test_a_small_cache_evicts_and_changes_nothing():
    policy = policy_of("gemma3")
    small = LocalSampler(policy, cache_gb=80 * LocalSampler(policy).token_bytes / 1e9)
    assert [row.ids for row in converse(small)] == [row.ids for row in converse(LocalSampler(policy))]
    assert small.usage.evicted_tokens > 0
    with pytest.raises(RunError, match=r"rollout\.cache_gb"):
        ask(small, request(range(100)))


def test_a_prompt_longer_than_a_pass_is_read_in_pieces(monkeypatch):
    policy = policy_of()
    expected = ask(LocalSampler(policy), request())[0].ids
    monkeypatch.setattr(type(policy.hardware), "tokens_per_pass", 7)
    assert ask(LocalSampler(policy), request())[0].ids == expected


def test_a_late_request_joins_the_running_batch():
    sampler = LocalSampler(policy_of())

    async def overtake():
        long = asyncio.create_task(sampler.sample(request(max_tokens=400)))
        for seed in range(3):
            await sampler.sample(request(max_tokens=2, seed=seed))
        return long.done()

    assert serve(sampler, overtake()) is False


@pytest.mark.parametrize("layout", ["auto", "flat"])
def test_the_finish_reason_is_the_samplers_own(layout):
    sampler = LocalSampler(policy_of(layout=layout))
    (free,) = ask(sampler, request())
    assert (free.finish_reason, len(set(free.ids))) == ("length", 5)
    early, at_the_cap, on_padding = ask(
        sampler,
        request(stop_ids={free.ids[1], free.ids[3]}),
        request(stop_ids={free.ids[4]}),
        request(stop_ids=range(VOCABULARY)),
    )
    assert (early.ids, early.finish_reason, len(early.logprobs)) == (free.ids[:2], "stop", 2)
    assert (at_the_cap.ids, at_the_cap.finish_reason) == (free.ids, "stop")
    assert on_padding.ids == free.ids[:1]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_an_update_reaches_the_sampler(lora_rank):
    policy = policy_of("wide_qwen2", lora_rank=lora_rank)
    sampler = LocalSampler(policy)
    stale = converse(sampler)
    Learner(policy, LearnerSettings()).learn([random_rows(0)], 1e-3)

    def gap(rows):
        sampled = torch.tensor([logprob for row in rows for logprob in row.sampler_logprobs])
        return (sampled - policy.network.logprobs(rows, 1.0)[0]).abs().max()

    assert gap(converse(sampler)) < 1e-3 < gap(stale)
    assert ask(sampler, request())[0].policy_version == 1


def test_outputs_that_are_not_finite_stop_the_run():
    policy = policy_of()
    with torch.no_grad():
        policy.network.model.lm_head.weight[5] = math.nan
    with pytest.raises(RunError, match="not finite"):
        ask(LocalSampler(policy), request())
