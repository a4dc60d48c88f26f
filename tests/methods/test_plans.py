"""Sampling plans, with a real model."""

import contextlib
import json
from collections import Counter
from dataclasses import replace

import pytest

from sapwood import Group, InputError, Score
from sapwood.algorithms.groups import has_mixed_outcomes
from sapwood.config.loader import load_recipe
from sapwood.methods.canopy import SuccessCount, group_size_for, mixed_chance
from sapwood.methods.dpo import first_bad_turns
from sapwood.methods.grpo_roc import downsample, penalty
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.local_agent import LocalAgent
from sapwood.runtime.tiny_cache import starting_policy
from sapwood.train import dry_run
from tests.support.chat import METHODS, episode_of
from tests.support.training import learn_from, state_of
from tests.support.vectors import near, vectors


@pytest.fixture
def state_for(recipe):
    with contextlib.ExitStack() as stack:

        def make(env, **algorithm):
            overrides = {
                "env": {"name": f"{METHODS}:{env}"} | algorithm.pop("options", {}),
                "harness.max_turns": 4,
            }
            settings = load_recipe(recipe, overrides | {f"algorithm.{k}": v for k, v in algorithm.items()})
            run = stack.enter_context(open_run(settings))
            agent = LocalAgent(run, starting_policy(run, settings.model))
            return state_of(agent)

        yield make


def test_every_epoch_holds_every_task_once_and_no_two_episodes_share_a_seed(state_for):
    state = state_for("Counter", tasks_per_step=6, group_size=2)
    episodes = [episode for step in range(1, 4) for episode in state.collect_rollouts(step).episodes]
    epochs = [tuple(e.task.id for e in episodes[start : start + 10 : 2]) for start in (0, 10, 20)]
    assert all(sorted(epoch) == list("01234") for epoch in epochs) and len(set(epochs)) > 1
    assert len({e.seed for e in episodes}) == len({e.id for e in episodes}) == 36
    assert set(Counter(e.group_id for e in episodes).values()) == {2}


@pytest.mark.parametrize("env", ["Saved", "Counter"], ids=["snapshot", "replay"])
@pytest.mark.parametrize("rounds", [1, 2])
def test_a_fork_keeps_its_parents_tokens_and_state_and_computes_only_its_own(state_for, env, rounds):
    state = state_for(env, name="tree_grpo", group_size=8, fork_rounds=rounds)
    batch = state.collect_rollouts(1)
    by_id = {episode.id: episode for episode in batch.episodes}
    forks = [episode for episode in batch.episodes if episode.branch]
    assert [len(group.episodes) for group in batch.groups] == [8, 8]
    assert list(Counter(fork.branch.root for fork in forks).values()) == [3] * 4
    assert any(by_id[fork.branch.parent].branch for fork in forks) == (rounds == 2)
    assert len({fork.branch.turn for fork in forks}) > 2
    for fork in forks:
        parent, at = by_id[fork.branch.parent], fork.branch.turn
        assert fork.turns[:at] == parent.turns[:at] and fork.turns[at].added_ids == parent.turns[at].added_ids
        assert fork.turns[at].reply_ids != parent.turns[at].reply_ids
        total = int(fork.turns[0].seen.split()[1]) + sum(sum(turn.reply.encode()) for turn in fork.turns)
        assert (fork.last_observation[0].text, fork.score.success) == (str(total), total % 2)
    own = sum(len(t.added_ids) + len(t.reply_ids) for episode in batch.episodes for t in episode.own_turns)
    assert batch.metrics["tokens/sampler"] < own
    assert max(learn_from(state, batch).stats.logprob_gaps) < 1e-4


def test_forks_share_no_state_with_each_other(state_for):
    batch = state_for("Careless", name="tree_grpo", group_size=12).collect_rollouts(1)
    assert {len(episode.turns) for episode in batch.episodes} == {3}


def test_a_replay_that_sees_something_else_is_unscored_and_says_why(state_for):
    batch = state_for("Counter", name="tree_grpo", group_size=8, options={"drifts": True}).collect_rollouts(1)
    late = [episode for episode in batch.episodes if episode.branch and episode.branch.turn]
    assert late and all(e.score is None and "define snapshot()" in e.failure.summary for e in late)


def test_an_irreversible_tool_is_never_replayed(recipe):
    with pytest.raises(InputError, match="irreversible tool send"):
        dry_run(recipe, overrides={"env.name": f"{METHODS}:Mailer", "algorithm.name": "tree_grpo"})


def test_failures_are_tried_again_from_their_first_bad_turn(state_for):
    batch = state_for("Saved", name="dpo", plan="retry", segment_turns=2, group_size=8).collect_rollouts(1)
    by_id = {episode.id: episode for episode in batch.episodes}
    parents = [by_id[episode.branch.parent] for episode in batch.episodes if episode.branch]
    assert len(parents) == 8 and not any(parent.solved for parent in parents)
    episode = episode_of(0, replies=[[1], [2], [3]])
    first, second, third = episode.turns
    assert first_bad_turns(episode) == [0, 1, 2]
    judged = (first, replace(second, shaping={"process": -0.2}), replace(third, status="invalid"))
    assert first_bad_turns(replace(episode, turns=judged)) == [1]


def test_tied_groups_are_replaced_until_the_batch_is_full(state_for):
    state = state_for("Counter", name="dapo", group_size=2, tasks_per_step=4, refills=9)
    batch = state.collect_rollouts(1)
    assert len(batch.groups) == 4 and all(map(has_mixed_outcomes, batch.groups)) and len(batch.episodes) > 8
    assert [group.rewards for group in state.collect_rollouts(1).groups] == [
        group.rewards for group in batch.groups
    ]


def test_with_no_mixed_group_in_all_its_rounds_a_step_learns_nothing(state_for):
    state = state_for("Mailer", name="dapo", refills=1)
    batch = state.collect_rollouts(1)
    assert (batch.groups, len(batch.episodes), learn_from(state, batch).stats.grad_norms) == ([], 16, [])


def attempt(success, *statuses, ending="done"):
    episode = episode_of(0, id=json.dumps([success, statuses]), replies=[[5]] * len(statuses), ending=ending)
    turns = tuple(replace(turn, status=status) for turn, status in zip(episode.turns, statuses, strict=True))
    return replace(episode, turns=turns, score=Score(success))


def test_rocs_penalty():
    assert penalty(attempt(1, "ok")) == 0.5
    assert penalty(attempt(1, "tool_error", "ok", "malformed", "ok")) == 0.5 + 0.25
    assert penalty(attempt(0, "ok", "ok", ending="turn_cap")) == 1


@pytest.mark.parametrize(("wins", "kept"), [(1, 1), (2, 2), (8, 4), (12, 6), (14, 6), (15, 7)])
def test_roc_keeps_the_proportion_with_two_of_each_and_the_cleanest_successes(wins, kept):
    successes = [attempt(1, *["tool_error"] * faults, "ok", "ok") for faults in reversed(range(wins))]
    failures = [attempt(0, "tool_error", "ok")] * (16 - wins)
    chosen = downsample(Group("g", (*successes, *failures)), 8).episodes
    assert chosen == (*successes[::-1][:kept], *failures[: 8 - kept])


@vectors("signal_coverage")
def test_the_chance_of_a_useful_group(inputs, expected):
    assert list(map(mixed_chance, inputs["p"], inputs["n"])) == near(expected["mixed"])


def test_a_group_is_the_smallest_that_is_useful_and_easy_tasks_need_large_ones_too():
    assert [group_size_for(p, 0.8, 64) for p in (0.5, 0.05, 0.95, 0.001)] == [4, 32, 32, 64]
    assert SuccessCount(solved=3, tries=8).rate(prior=0.5) == (3 + 1) / (8 + 2)


def test_canopy_spends_its_budget_on_fewer_tasks_as_they_fail_and_skips_none(state_for):
    state = state_for("Mailer", name="canopy", tasks_per_step=4, group_size=4, max_group_size=8)
    batches = [state.collect_rollouts(step) for step in (1, 2, 3, 4)]
    assert [[len(group.episodes) for group in batch.groups] for batch in batches] == [[4] * 4, *[[8, 8]] * 3]
    dealt = Counter(group.episodes[0].task.id for batch in batches for group in batch.groups)
    assert dealt == dict.fromkeys("01234", 2)


@pytest.mark.parametrize("group_size", [3, 5, 7])
def test_canopy_spends_all_its_budget_whatever_the_cap(state_for, group_size):
    state = state_for("Mailer", name="canopy", tasks_per_step=4, group_size=group_size, max_group_size=9)
    assert {len(state.collect_rollouts(step).episodes) for step in (1, 2, 3)} == {4 * group_size}


@pytest.mark.parametrize(("cosine", "keep_easy", "kept"), [(0.79, 0, 2), (0.81, 0, 0), (0.81, 1, 2)])
def test_predictions_follow_real_actions_and_easy_ones_are_dropped(
    state_for, monkeypatch, cosine, keep_easy, kept
):
    class Embedder:
        def similarities(self, guesses, truths):
            asked.update(truths)
            return [cosine] * len(guesses)

    asked = set()
    monkeypatch.setattr("sapwood.model.embedder.Embedder", lambda name: Embedder())
    state = state_for("Counter", plan="predict", keep_easy=keep_easy, prediction_tokens=2)
    state.method.pieces["plan"].open_extras(models=None)
    batch = state.collect_rollouts(1)
    guesses = [episode for episode in batch.episodes if episode.kind == "prediction"]
    assert len(batch.groups) == kept and {guess.reward for guess in guesses} == {cosine > 0.8}
    totals = set()
    for (turn,) in (guess.turns for guess in guesses):
        opening, *_, last = turn.observation
        replies = [message.text for message in turn.observation if message.speaker == "assistant"]
        assert last.text == "Predict the result." and len(turn.reply_ids) <= 2
        totals.add(str(int(opening.text.split()[1]) + sum("".join(replies).encode())))
    assert asked == totals
