"""The learner on the tree, against one row at a time through an untouched model."""

import copy
import functools
import math
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sapwood import RunError
from sapwood.algorithms.losses import clipped, likelihood
from sapwood.config.models import ModelSettings
from sapwood.config.settings import LearnerSettings
from sapwood.core.episode import Row
from sapwood.core.tree import TokenTree
from sapwood.learn.batches import WeightedRow
from sapwood.learn.learner import Learner
from sapwood.learn.objective import Objective, Tokens, kl_k3
from sapwood.learn.packing import MicroBatch, pack
from sapwood.learn.passes import backpropagate
from sapwood.learn.schedule import learning_rate
from sapwood.methods.dpo import dpo
from sapwood.methods.gspo import gspo
from sapwood.model import head, prefixes
from sapwood.model.network import inputs_of
from sapwood.model.policy import Policy
from tests.support.models import (
    ARCHITECTURES,
    FLAT,
    WINDOW,
    gradient_of,
    plain_logprobs,
    plain_model,
    policy_of,
    random_rows,
    relative_error,
)
from tests.support.training import with_keys


def off_policy(tokens):
    """Clips some tokens, by each episode's own sign: summing advantages on shared tokens would be wrong."""
    stale = replace(tokens, behaviour_logprobs=torch.full_like(tokens.advantages, -6.0))
    return with_keys(clipped, clip=0.2)(stale)


def plain_loss(model, rows, loss, temperature=1.0, behaviour=None):
    logprobs = torch.cat([plain_logprobs(model, entry.row, temperature) for entry in rows])
    advantages = torch.tensor([advantage for entry in rows for advantage in entry.advantages])
    weights, episodes, groups = (
        torch.tensor([getattr(entry, name) for entry in rows for _ in entry.row.sampled])
        for name in ("weight", "episode", "group")
    )
    tokens = Tokens(
        logprobs, logprobs.detach() if behaviour is None else behaviour, advantages, episodes, groups
    )
    return (loss(tokens) * weights).sum()


def plain_backward(model, rows, loss, temperature=1.0, behaviour=None):
    model.zero_grad()
    total = plain_loss(model, rows, loss, temperature, behaviour)
    total.backward()
    return total.item(), gradient_of(model)


def learner_of(policy, temperature=1.0, **settings):
    return Learner(policy, LearnerSettings(**settings), temperature)


def with_advantage(entry, advantage):
    return replace(entry, advantages=[advantage] * len(entry.advantages))


def weighted(row):
    return WeightedRow(row, [1.0] * len(row.sampled), 1.0)


@pytest.mark.parametrize("layout", ["auto", "blocks"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradient_equal_the_plain_ones_at_any_micro_batch(architecture, layout):
    plain = plain_model(architecture)
    policy = policy_of(architecture, layout=layout)
    for seed, temperature in enumerate([1.0, 0.7, 1.0]):
        rows = random_rows(seed, length=90 if seed == 2 else 14)
        assert max(len(entry.row.ids) for entry in rows) > 2 * WINDOW
        loss, gradient = plain_backward(plain, rows, off_policy, temperature)
        for budget in (1, 25, 10_000):
            update = learner_of(policy, temperature, micro_batch_tokens=budget).backward(
                rows, Objective(off_policy)
            )
            assert update.losses[0] == pytest.approx(loss, rel=1e-5, abs=3e-6)
            assert relative_error(gradient_of(policy.network.model), gradient) < 1e-5


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_runs_on_the_tree_or_says_why_not(architecture):
    why_flat = policy_of(architecture).network.why_flat
    assert FLAT[architecture] in why_flat if architecture in FLAT else why_flat is None


@pytest.mark.parametrize("architecture", ["llama", "olmo_hybrid"])
@pytest.mark.parametrize("name", ["gspo", "dpo"])
def test_a_loss_that_couples_rows_has_the_plain_gradient_at_any_micro_batch(architecture, name):
    def loss(tokens):
        stale = torch.full_like(tokens.advantages, -5.7)
        if name == "dpo":
            return with_keys(dpo, beta=0.5)(tokens, reference=stale)
        return gspo(replace(tokens, behaviour_logprobs=stale), clip=0.1, clip_high=None)

    policy = policy_of(architecture)
    rows = random_rows(4)
    rows[1] = with_advantage(rows[1], 0.0)  # its tokens still count in its episode's ratio
    expected, gradient = plain_backward(plain_model(architecture), rows, loss)
    for budget in (1, 25, 10_000):
        update = learner_of(policy, micro_batch_tokens=budget).backward(
            rows, Objective(loss, tokenwise=False)
        )
        assert update.losses[0] == pytest.approx(expected, rel=1e-5)
        assert relative_error(gradient_of(policy.network.model), gradient) < 1e-5


def test_later_updates_on_a_batch_are_clipped_against_the_weights_that_sampled_it():
    loss = with_keys(clipped, clip=0.02)
    plain = plain_model("llama")
    rows = random_rows(5)
    updates = [rows[:4], rows[4:]] * 2
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, (0.9, 0.99), weight_decay=0)
    expected = []
    sampled = [torch.cat([plain_logprobs(plain, entry.row) for entry in part]).detach() for part in updates]
    for part, behaviour in zip(updates, sampled, strict=True):
        expected.append(plain_backward(plain, part, loss, behaviour=behaviour)[0])
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
    stats = learner_of(policy_of("llama")).learn(updates, 1e-3, Objective(loss))
    assert stats.losses == pytest.approx(expected, rel=1e-3)
    first = len(sampled[0])
    assert not any(stats.clipped[:first]) and any(stats.clipped[first:])


def test_a_faint_leak_between_neighbouring_tokens_is_found():
    model = plain_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: y + 1e-7 * y.roll(1, 1))
    assert "mixes neighbouring tokens" in Policy(model, None, ModelSettings(name="x")).network.why_flat


def test_an_unusual_output_layer_is_left_to_the_model():
    def odd():
        model = plain_model("llama")
        model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.sin()))
        return model

    policy = Policy(odd(), None, ModelSettings(name="x", device="cpu"))
    rows = random_rows(0)
    learner_of(policy).backward(rows)
    assert "output layer" in policy.network.why_flat
    assert (
        relative_error(gradient_of(policy.network.model), plain_backward(odd(), rows, likelihood)[1]) < 1e-5
    )


@pytest.mark.parametrize("architecture", ["wide_qwen2", "gemma3", "gpt2", "qwen3_5", "olmo_hybrid"])
@pytest.mark.parametrize(("layout", "checkpointing"), [("flat", False), ("auto", True)])
def test_flat_rows_and_checkpointing_change_nothing(architecture, layout, checkpointing):
    policy = policy_of(architecture, layout=layout)
    rows = random_rows(3)
    learner_of(policy, gradient_checkpointing=checkpointing).backward(rows)
    _, gradient = plain_backward(plain_model(architecture), rows, likelihood)
    assert relative_error(gradient_of(policy.network.model), gradient) < 1e-5


def test_steps_equal_plain_adamw_with_clipping():
    plain = plain_model("wide_qwen2")
    learner = learner_of(policy_of("wide_qwen2"), weight_decay=0.1)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-4, betas=(0.9, 0.99), weight_decay=0.1)
    start = torch.nn.utils.parameters_to_vector(plain.parameters()).detach()
    for seed, scale in enumerate([1.0, 1e-3, 5.0]):  # Adam ignores a scale that all steps share
        rows = [replace(entry, weight=scale * entry.weight) for entry in random_rows(seed)]
        plain_backward(plain, rows, likelihood)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        assert learner.learn([rows], 1e-4).grad_norms[0] == pytest.approx(norm.item(), rel=1e-4)
        assert (norm > 1) == (scale >= 1)
    ours, theirs = (
        torch.nn.utils.parameters_to_vector(m.parameters()) for m in (learner.policy.network.model, plain)
    )
    assert relative_error(ours - start, theirs - start) < 1e-2
    assert learner.policy.version == 3


@pytest.mark.parametrize("architecture", ["wide_qwen2", "gpt2"])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_kl_is_to_the_reference_model(architecture, lora_rank):
    learner = learner_of(policy_of(architecture, lora_rank=lora_rank))
    objective = Objective(kl=0.5)
    learner.policy.freeze_reference()
    rows = random_rows(1)
    assert max(learner.learn([rows], 1e-3, objective).kls) == pytest.approx(0, abs=1e-9)
    rows = [with_advantage(entry, 0.0) for entry in rows]
    update = learner.backward(rows, objective)
    start = plain_model(architecture)
    ours, _ = learner.policy.network.logprobs([entry.row for entry in rows], 1.0)
    kl = kl_k3(ours, torch.cat([plain_logprobs(start, entry.row) for entry in rows]))
    weights = torch.tensor([entry.weight for entry in rows for _ in entry.row.sampled])
    assert fmean(update.kls) == pytest.approx(kl.mean().item(), rel=1e-3) and kl.mean() > 1e-5
    assert update.losses[0] == pytest.approx(0.5 * (kl * weights).sum().item(), rel=1e-3)


def test_lora_has_the_plain_gradient_and_leaves_the_base_alone():
    import peft

    policy = policy_of("wide_qwen2", lora_rank=4)
    rows = random_rows(2)
    learner = learner_of(policy, micro_batch_tokens=30)
    learner.learn([rows], 1e-3)
    plain = plain_model("wide_qwen2")
    peft.get_peft_model(plain, peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear"))
    assert policy.trained and all("lora_" in name for name in policy.trained)
    plain.load_state_dict(policy.trained, strict=False)
    learner.backward(rows)
    assert (
        relative_error(gradient_of(policy.network.model), plain_backward(plain, rows, likelihood)[1]) < 1e-5
    )


def test_entropy_equals_the_plain_one(monkeypatch):
    monkeypatch.setitem(head.TILE_ELEMENTS, "cpu", 1)
    row = random_rows(0)[0].row
    logits = plain_model("gemma3")(torch.tensor([row.ids])).logits[0, [p - 1 for p in row.sampled]]
    _, entropy = policy_of("gemma3").network.logprobs([row], 0.7)
    assert relative_error(entropy, torch.distributions.Categorical(logits=logits / 0.7).entropy()) < 1e-5


@pytest.mark.integration
def test_logits_are_never_held_whole_in_either_pass():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, _, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and not result.is_sparse:
                self.elements = max(self.elements, result.numel())
            return result

    vocabulary = 40_000
    row = Row(list(range(400)), list(range(1, 400)), [0.0] * 399)
    policy = Policy(plain_model("llama", vocab_size=vocabulary), None, ModelSettings(name="x", device="cpu"))
    learner = learner_of(policy)
    rows = [weighted(row)]
    with Largest() as largest:
        learner.backward(rows)
    assert largest.elements < 399 * vocabulary / 10
    _, gradient = plain_backward(plain_model("llama", vocab_size=vocabulary), rows, likelihood)
    assert relative_error(gradient_of(policy.network.model), gradient) < 1e-5


def test_dropout_is_off_even_with_checkpointing():
    policy = Policy(plain_model("gpt2", resid_pdrop=0.5).train(), None, ModelSettings(name="x", device="cpu"))
    learner = learner_of(policy, gradient_checkpointing=True)
    assert learner.backward(random_rows(0)).losses == learner.backward(random_rows(0)).losses


def test_rows_without_advantage_cost_nothing_and_an_empty_update_changes_nothing():
    learner = learner_of(policy_of())
    rows = random_rows(0)
    idle = [with_advantage(entry, 0.0) for entry in rows]
    assert learner.backward([rows[0], *idle]).computed_tokens == len(inputs_of(rows[0].row))
    for nothing in ([], idle):
        assert (learner.learn([nothing], 1.0).grad_norms, learner.policy.version) == ([], 0)


def test_a_gradient_that_is_not_finite_is_skipped_and_stops_the_run_if_it_repeats():
    learner = learner_of(policy_of())
    good = random_rows(0)
    bad = [with_advantage(good[0], math.nan), *good[1:]]

    def everything():
        return copy.deepcopy(
            (learner.policy.network.model.state_dict(), list(learner.optimiser.moments.values()))
        )

    learner.learn([good], 1e-3)
    before = everything()
    assert learner.learn([bad], 1e-3).skipped
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert not learner.learn([good], 1e-3).skipped
    assert learner.learn([bad], 1e-3).skipped and learner.learn([bad], 1e-3).skipped
    with pytest.raises(RunError, match="not finite 3 times"):
        learner.learn([bad], 1e-3)


def test_untrained_positions_are_left_out_and_not_multiplied_by_zero():
    policy = policy_of()
    with torch.no_grad():
        policy.network.model.get_input_embeddings().weight[9] = math.nan
    update = learner_of(policy).learn([[weighted(Row([1, 2, 3, 9, 9], [2], [0.0]))]], 1e-3)
    assert not update.skipped and update.grad_norms[0] > 0


@pytest.mark.parametrize("budget", [1, 30, 60, 1000])
@pytest.mark.parametrize("seed", range(5))
def test_micro_batches_hold_every_row_once_within_a_budget_of_unique_tokens(seed, budget):
    rows = random_rows(seed, count=30)
    batches = pack(rows, budget, as_tree=True)
    assert sorted(id(entry) for batch in batches for entry in batch.rows) == sorted(map(id, rows))
    for batch in batches:
        inputs = [inputs_of(entry.row) for entry in batch.rows]
        assert batch.tokens == len(TokenTree(inputs)) <= max(budget, *map(len, inputs))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("min_pass", [1, 8, 1000])
@pytest.mark.parametrize(("seed", "budget"), [(0, 1), (1, 1), (2, 40), (3, 60), (4, 100)])
def test_each_node_is_computed_once_at_any_micro_batch(monkeypatch, seed, budget, min_pass, checkpointing):
    policy = policy_of()
    rows = random_rows(seed, count=24)
    passes = []
    policy.network.model.base_model.register_forward_hook(lambda _, __, out: passes.append(out[0].shape[1]))
    monkeypatch.setattr(prefixes, "MIN_PASS", min_pass)
    update = learner_of(policy, micro_batch_tokens=budget, gradient_checkpointing=checkpointing).backward(
        rows
    )
    assert update.micro_batches > 1
    assert sum(passes) == update.computed_tokens == len(TokenTree(inputs_of(entry.row) for entry in rows))
    _, gradient = plain_backward(plain_model("llama"), rows, likelihood)
    assert relative_error(gradient_of(policy.network.model), gradient) < 1e-5


@pytest.mark.parametrize("seed", range(6))
def test_prefixes_are_shared_rightly_even_between_micro_batches_in_no_order(seed):
    policy = policy_of()
    rows = random_rows(seed, count=24)
    batches = [MicroBatch(rows[start : start + 4], 0) for start in range(0, len(rows), 4)]
    policy.clear_gradients()
    backpropagate(
        batches,
        lambda some, shared: policy.network.logprobs(some, 1.0, shared)[0],
        lambda _, logprobs: logprobs.sum(),
        tokenwise=True,
    )
    plain = plain_model("llama")
    sum(plain_logprobs(plain, entry.row).sum() for entry in rows).backward()
    assert relative_error(gradient_of(policy.network.model), gradient_of(plain)) < 1e-5


def test_a_prompt_longer_than_a_usual_pass_is_still_shared():
    policy = policy_of("llama")
    prompt = [5] * (policy.hardware.tokens_per_pass + 1)
    rows = [Row([*prompt, token, 7], [len(prompt) + 1], [0.0]) for token in range(8)]
    update = learner_of(policy).backward([weighted(row) for row in rows])
    assert update.computed_tokens == len(prompt) + len(rows)


def test_schedules():
    def rates(**settings):
        return list(
            map(functools.partial(learning_rate, LearnerSettings(lr=1, **settings), steps=4), [1, 2, 3, 4])
        )

    assert rates() == [1, 1, 1, 1]
    assert rates(schedule="linear") == [1, 0.75, 0.5, 0.25]
    assert rates(schedule="cosine", warmup_steps=2) == pytest.approx([0.5, 1, 1, 0.5])


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_is_close_to_float32(device, lora_rank):
    gradients = []
    for settings in ({"dtype": "float32"}, {"dtype": "bfloat16", "device": device}):
        policy = policy_of("wide_qwen2", lora_rank=lora_rank, **settings)
        learner_of(policy, micro_batch_tokens=40).backward(random_rows(0))
        assert policy.network.on_tree
        gradients.append(gradient_of(policy.network.model))
    assert 0 < relative_error(*gradients) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_gpu_gives_the_plain_gradient(architecture):
    policy = policy_of(architecture, device="cuda", dtype="float32")
    rows = random_rows(2, length=90)
    learner_of(policy).backward(rows)
    _, gradient = plain_backward(plain_model(architecture), rows, likelihood)
    assert relative_error(gradient_of(policy.network.model), gradient) < 1e-4
