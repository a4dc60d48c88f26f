"""A grammar's mask, in the sampler and in the learner, against a plain masked softmax."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sapwood.core.episode import Row
from sapwood.core.sampling import TokenMask
from sapwood.model.head import OwnLogits
from sapwood.model.sampler import LocalSampler
from tests.support.models import VOCABULARY, gradient_of, plain_model, policy_of, relative_error
from tests.support.sampling import PROMPT, ask, request

NEARLY_ALL = [token for token in range(VOCABULARY - 20) if token != 40]  # it ends before the vocabulary does
FEW = [9, 11, 20]  # in the first tile alone


def mask_of(ids):
    return TokenMask(np.packbits(np.isin(range(max(ids) + 1), ids), bitorder="little").tobytes())


def masked_softmax(logits, ids):
    bias = torch.full_like(logits, -torch.inf)
    bias[ids] = 0
    return (logits + bias).log_softmax(0)


@pytest.mark.parametrize(
    ("architecture", "has_own_logits"), [("llama", False), ("gemma3", False), ("olmo_hybrid", True)]
)
def test_the_learners_gradient_is_that_of_a_masked_softmax(architecture, has_own_logits, monkeypatch):
    monkeypatch.setattr("sapwood.model.head.TILE_ELEMENTS", {"cpu": 1})
    ids = [5, 6, 9, 11, 270, 8]
    # The rows share every state, with other masks. The first has a free token, and one among `allowed_ids`.
    choices = [{2: FEW, 4: NEARLY_ALL, 5: [8, 290]}, {2: NEARLY_ALL, 3: FEW}]
    rows = [
        Row(ids, [2, 3, 4, 5], allowed_ids={5: [8, 290]}, masks={2: mask_of(FEW), 4: mask_of(NEARLY_ALL)}),
        Row(ids, [2, 3], masks={2: mask_of(NEARLY_ALL), 3: mask_of(FEW)}),
    ]
    network = policy_of(architecture).network
    if has_own_logits:
        network = replace(network, head=OwnLogits())
    logprobs, entropy = network.logprobs(rows, 0.7)
    (logprobs * torch.arange(1, 7)).sum().backward()

    model = plain_model(architecture)
    logits = model(torch.tensor([ids])).logits[0] / 0.7
    places = [
        (at, kept.get(at, range(VOCABULARY)))
        for row, kept in zip(rows, choices, strict=True)
        for at in row.sampled
    ]
    plain = torch.stack([masked_softmax(logits[at - 1], list(kept)) for at, kept in places])
    expected = plain[range(6), [ids[at] for at, _ in places]]
    (expected * torch.arange(1, 7)).sum().backward()
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(entropy, torch.special.entr(plain.detach().exp()).sum(1), atol=1e-4, rtol=0)
    for weight in network.model.parameters():
        weight.grad = weight.grad.to_dense()
    assert relative_error(gradient_of(network.model), gradient_of(model)) < 1e-4


def test_requests_at_one_node_each_draw_within_their_own_mask():
    choices = [FEW, NEARLY_ALL, None] * 4
    requests = [
        replace(request(max_tokens=1, seed=seed), mask=ids and mask_of(ids))
        for seed, ids in enumerate(choices)
    ]
    samples = ask(LocalSampler(policy_of()), *requests)
    logits = plain_model("llama")(torch.tensor([PROMPT])).logits[0, -1]
    for sample, ids in zip(samples, choices, strict=True):
        expected = masked_softmax(logits, ids or list(range(VOCABULARY)))[sample.ids[0]]
        assert sample.logprobs[0] == pytest.approx(expected.item(), abs=1e-4)
        assert sample.is_masked == bool(ids)
