"""Advantage estimators, against values computed independently."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from sapwood import Credited, Group, Score
from sapwood.algorithms.baselines import normalise
from sapwood.algorithms.gae import token_rewards
from sapwood.algorithms.placebo import with_shuffled_rewards
from sapwood.core.episode import Branch
from sapwood.core.message import Message
from sapwood.methods.gigpo import anchor_texts
from sapwood.methods.reinforce import Reinforce
from tests.support.chat import episode_of
from tests.support.training import credit
from tests.support.vectors import near, vectors


def advantages(rule, episodes, **given):
    """Of every sampled token, in the order of the episodes."""
    by_id = {entry.episode.id: entry.token_advantages for entry in credit(rule, episodes, **given)}
    return [advantage for episode in episodes for advantage in by_id[episode.id]]


def scored(rewards, groups=None):
    pairs = enumerate(zip(rewards, groups or "g" * len(rewards), strict=True))
    return [episode_of(reward, group=group, id=str(n), replies=[[n]]) for n, (reward, group) in pairs]


def judged(successes):
    return [replace(e, score=Score(success)) for e, success in zip(scored(successes), successes, strict=True)]


def walk(rewards, observations=None, id="e", **columns):
    """A turn of one token for each reward. `columns` give other fields of the turns."""
    episode = episode_of(0, id=id, replies=[[5]] * len(rewards))
    columns["shaping"] = [{"step": reward} for reward in rewards]
    columns["observation"] = [(Message.of("user", text),) for text in observations or "o" * len(rewards)]
    changes = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    return replace(episode, turns=tuple(replace(t, **c) for t, c in zip(episode.turns, changes, strict=True)))


@vectors("grpo_std", "grpo_mean_only")
def test_grpo(inputs, expected):
    options = {"divide_by_std": inputs["divide_by_std"], "singleton": inputs["singleton"]}
    if inputs["ddof"] == 0:  # which only separate channels use
        assert normalise(inputs["rewards"], ddof=0, **options) == near(expected["advantages"])
    else:
        assert advantages("grpo", scored(inputs["rewards"], inputs["group"]), **options) == near(
            expected["advantages"]
        )


@vectors("rloo")
def test_rloo(inputs, expected):
    episodes = scored(inputs["rewards"], inputs["group"])
    assert advantages("rloo", episodes, singleton=inputs["singleton"]) == near(expected["advantages"])


@vectors("dark_room")
@pytest.mark.parametrize("rule", ["grpo", "turns"])
def test_the_dark_room(inputs, expected, rule):
    weight = inputs["lambda"]
    episodes = [walk([weight * value], id=str(n)) for n, value in enumerate(inputs["shaping"])]
    assert advantages(rule, episodes) == near(expected["std"])
    assert advantages(rule, episodes, divide_by_std=False) == near(expected["mean_only"])
    apart = advantages(rule, episodes, separate_channels=True, channel_weights={"": {"step": weight}})
    assert apart == near(expected["decoupled"])


def test_a_turn_scores_its_episodes_outcome_and_its_own_shaping():
    episodes = [replace(walk([0.2, -0.2], id="a"), score=Score(1)), walk([0, 0], id="b")]
    assert advantages("turns", episodes, divide_by_std=False) == near([0.7, 0.3, -0.5, -0.5])


def test_a_penalty_stays_a_penalty_in_a_channel_of_its_own():
    episodes, weights = [walk([-2], id="a"), walk([0], id="b")], {"": {"step": -0.5}}
    assert advantages("grpo", episodes, separate_channels=True, channel_weights=weights) == near([-0.5, 0.5])


@vectors("gigpo")
def test_gigpo(inputs, expected):
    episodes = [walk(e["rewards"], e["observations"], str(n)) for n, e in enumerate(inputs["episodes"])]
    options = {key: inputs[key] for key in ("gamma", "episode_statistics")}
    options["divide_by_std"] = inputs["mode"] == "mean_std"
    assert advantages("gigpo", episodes, **options, step_weight=inputs["step_weight"]) == near(
        expected["advantages"]
    )
    assert advantages("gigpo", episodes, **options, step_weight=0) == near(expected["episode_advantages"])


def test_gigpo_fines_an_invalid_action_and_not_the_turns_before_it():
    episodes, metrics = [walk([0, 0], "ab", "0", status=["ok", "invalid"]), walk([0, 0], "ab", "1")], {}
    ours = advantages("gigpo", episodes, divide_by_std=False, invalid_penalty=0.4, metrics=metrics)
    assert ours == near([0.1, -0.3 - 0.2, 0.1, 0.1 + 0.2])
    assert metrics == {"credit/turns_per_anchor": 2}


def test_an_observation_joins_the_first_anchor_that_is_like_it():
    seen = ["You are in the hall at 10:00.", "A cellar.", "You are in the hall at 10:01."]
    assert anchor_texts(seen, 0.95) == [seen[0], seen[1], seen[0]] and anchor_texts(seen, 1) == seen


@vectors("tree_grpo")
def test_tree_grpo(inputs, expected):
    leaves = zip(scored(inputs["leaf_rewards"]), inputs["tree"], strict=True)
    roots = {tree: str(inputs["tree"].index(tree)) for tree in inputs["tree"]}
    episodes = [e if e.id == roots[t] else replace(e, branch=Branch("", 0, roots[t])) for e, t in leaves]
    assert advantages("tree", episodes, singleton=inputs["singleton"]) == near(expected["advantages"])


@vectors("gae")
def test_gae(inputs, expected):
    def acted(values):
        return [value for value, mask in zip(values, inputs["mask"], strict=True) if mask]

    episode = walk(acted(inputs["rewards"]))
    options = {"values": {"e": acted(inputs["values"])}, "gamma": inputs["gamma"], "lam": inputs["lambda"]}
    (plain,) = credit("gae", [episode], whiten=False, **options)
    assert plain.advantage == near(acted(expected["advantages"]))
    assert plain.returns == near(acted(expected["returns"]))
    assert advantages("gae", [episode], **options) == near(acted(expected["whitened"]))


def test_no_reward_is_lost_on_a_token_that_was_not_sampled():
    episode = episode_of(0, replies=[[5], [6, 7, 8], [9]])
    drawn = [(None,), (-1.0, -1.0, None), (None,)]
    turns = tuple(replace(turn, sampler_logprobs=d) for turn, d in zip(episode.turns, drawn, strict=True))
    assert token_rewards(replace(episode, turns=turns), [1, 10, 100]) == [1, 110]


def test_spa_learns_from_the_progress_and_a_bonus_for_each_valid_action():
    episode = replace(walk([0, 0], status=["invalid", "ok"]), score=Score(1))
    estimates = {"progress": {"e": [0.3, 0.6]}, "values": {"e": [0.0, 0.0]}}
    options = {"whiten": False, "grounding": 0.5, **estimates}
    assert advantages("spa", [episode], keep_residual=False, **options) == near([1.4, 1.1])
    assert advantages("spa", [episode], **options) == near([1.5, 1.2])


@vectors("signbalance")
def test_signbalance(inputs, expected):
    assert advantages("signbalance", judged(inputs["correct"])) == near(expected["advantages"])


def test_reinforce_takes_its_baseline_from_earlier_batches_alone():
    rule = Reinforce()
    assert advantages(rule, [walk([0, 1])], gamma=0.5) == near([0.5, 1])
    assert advantages(rule, [walk([2])], baseline_decay=0.8) == near([2 - 0.75])
    assert advantages(rule, [walk([0])]) == near([-(0.8 * 0.75 + 0.2 * 2)])


def test_imitation_takes_each_different_success_once_up_to_a_cap():
    episodes = judged([1, 0, 1, 1, 0.5])
    episodes.append(replace(episodes[0], id="again"))
    assert sorted(entry.episode.turns[0].reply_ids for entry in credit("successes", episodes)) == [
        (0,),
        (2,),
        (3,),
    ]
    assert len(credit("successes", episodes, keep_per_task=2)) == 2
    assert credit("successes", judged([0, 0])) == []


def pairs_of(episodes, **options):
    return {
        (e.episode.group_id, e.episode.id): e.token_advantages for e in credit("pairs", episodes, **options)
    }


def test_the_best_is_paired_with_the_worst_and_ties_are_dropped():
    assert pairs_of(scored([0.5, 1, 0, 0.5])) == {("1>2", "1"): [1], ("1>2", "2"): [-1]}


def test_an_expert_is_paired_with_each_episode_and_can_lose():
    expert, *played = scored([1, 0, 1, 2])
    assert {pair for pair, _ in pairs_of([replace(expert, kind="demonstration"), *played])} == {"0>1", "3>0"}


def test_a_segment_starts_where_two_episodes_part_and_is_as_long_in_both():
    parent = episode_of(0, id="p", replies=[[1], [2], [3], [4], [5]])
    fork = replace(episode_of(1, id="f", replies=[[1], [7, 7], [8]]), branch=Branch("p", 1, "p"))
    assert pairs_of([parent, fork], segment_turns=3) == {
        ("f>p", "f"): [0, 1, 1, 1],
        ("f>p", "p"): [0, -1, -1, 0, 0],
    }


def test_a_turns_weight_multiplies_any_rules_advantage():
    assert Credited(walk([0, 0], weight=[0.5, 1.5]), 2).token_advantages == [1, 3]


@pytest.mark.parametrize(
    "rewards", [[1, 1, 1], [9.9] * 8, [0.1 + 0.2, 0.3, 0.3], [0.1 + 0.2 - 0.3, 0], [5], []]
)
@pytest.mark.parametrize("divide_by_std", [True, False])
def test_a_flat_group_has_exactly_no_advantage(rewards, divide_by_std):
    assert normalise(rewards, divide_by_std=divide_by_std) == [0.0] * len(rewards)


@pytest.mark.parametrize("rule", ["grpo", "turns", "rloo", "gigpo", "tree", "signbalance"])
@pytest.mark.parametrize("seed", range(3))
def test_advantages_within_a_group_cancel_in_any_order(rule, seed):
    rng = random.Random(seed)
    episodes = judged([rng.randint(0, 1) for _ in range(9)] + [0, 1])
    ours = dict(zip((e.id for e in episodes), advantages(rule, episodes), strict=True))
    rng.shuffle(episodes)
    assert sum(ours.values()) == near(0) and max(ours.values()) > 0
    assert advantages(rule, episodes) == near([ours[episode.id] for episode in episodes])


def test_shuffling_keeps_the_rewards_and_cuts_their_tie_to_the_episodes():
    episodes = [replace(walk([n], id=str(n)), score=Score(n / 40)) for n in range(40)]
    (group,) = with_shuffled_rewards([Group("g", tuple(episodes))], random.Random(0))
    for name in ("success", "step"):
        was, now = ([episode.channels[name] for episode in listed] for listed in (episodes, group.episodes))
        assert Counter(was) == Counter(now) and sum(a == b for a, b in zip(was, now, strict=True)) < 5
