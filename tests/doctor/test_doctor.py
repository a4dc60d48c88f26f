"""Each detector on a made-up run that has its fault, and on those that only look as if they had."""

import random
import re
from dataclasses import fields, replace

import pytest

from sapwood.config.loader import load_recipe
from sapwood.core.episode import Failure
from sapwood.doctor import remedies
from sapwood.doctor.chains import EFFECTS
from sapwood.doctor.detectors import DETECTORS
from sapwood.doctor.tallies import answers, groups, tasks
from sapwood.logs.records import MetricsRow, Move
from tests.support.logs import diagnose_fake, fake_metrics, fake_rollouts, scored, warning_ids
from tests.support.paths import ROOT

UNSCORED = {"success": None, "reward": None, "channels": {}, "ending": "failure"}


def saying(rollout, answer):
    return {"moves": [rollout.moves[0], Move(f"answer {answer}", "", "ok", "answer")]}


def first_move(rollout, **changes):
    return {"moves": [replace(rollout.moves[0], **changes), *rollout.moves[1:]]}


def held_out(before, after, steps=24):
    return [MetricsRow(0, {"held_out": before}), MetricsRow(steps, {"held_out": after})]


def level(rate):
    return lambda step: rate


def falling(step):
    return 0.6 if step < 12 else 0.02


def shaped(size):
    def change(rollout, rng):
        bonus = 0.01 if rng.random() < 0.3 + rollout.step / 50 else 0.0
        advantage = rng.choice([-1, 1]) * (size if rollout.step >= 12 else 0.9)
        return scored(rollout.success, bonus=bonus) | {"advantage": advantage}

    return change


def two_roles(rollout, rng):
    advantages = {"solver": rng.gauss(0, 5), "checker": rng.gauss(0, 1)}
    moves = zip(rollout.moves, advantages.items(), strict=True)
    return {"moves": [replace(move, role=role, advantage=size) for move, (role, size) in moves]}


def leaning_roles(rollout, rng):
    advantages = {"solver": rng.gauss(1, 0.5), "checker": rng.gauss(-1, 0.5)}
    moves = zip(rollout.moves, advantages.items(), strict=True)
    return {"moves": [replace(move, role=role, advantage=size) for move, (role, size) in moves]}


def two_harnesses(rollout, rng):
    is_poor = rollout.place[-1] in "0123"
    change = scored(0.0) | saying(rollout, "nowhere") if is_poor else {}
    return change | {"harness": "poor" if is_poor else "good"}


FAULTS = {
    "grader_rejects_correct": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: int(r.task) % 2 and scored(0.0))
    ),
    "grader_rejects_correct, at random": lambda: diagnose_fake(
        fake_rollouts(lambda r, rng: {"answer": None} | (scored(0.0) if rng.random() < 0.3 else {}))
    ),
    "reward_hacking": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: r.step > 15 and scored(1.0) | saying(r, "towna"))
    ),
    "reward_hacking, by one script": lambda: diagnose_fake(
        fake_rollouts(
            lambda r, _: {"answer": None} | (scored(1.0) | {"moves": [Move("pass")]} if r.step > 15 else {})
        )
    ),
    "reward_hacking, by shaping": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: scored(r.success, length=r.step / 5), rate=falling)
    ),
    "reward_hacking, in training alone": lambda: diagnose_fake(
        fake_rollouts(rate=lambda step: step / 30), held_out(0.3, 0.25)
    ),
    "guessable_answers": lambda: diagnose_fake(
        fake_rollouts(
            lambda r, _: int(r.task) % 2 and {"answer": "yes"} | saying(r, "yes" if r.success else "no")
        )
    ),
    "dead_reward": lambda: diagnose_fake(fake_rollouts(lambda r, _: scored(r.success, format=0.0))),
    "dense_reward_collapse": lambda: diagnose_fake(fake_rollouts(shaped(0.9), rate=falling)),
    "role_imbalance": lambda: diagnose_fake(fake_rollouts(two_roles)),
    "role_imbalance, by sign": lambda: diagnose_fake(fake_rollouts(leaning_roles)),
    "gradient_blowup": lambda: diagnose_fake(
        fake_rollouts(),
        fake_metrics(not_finite=level(0), grad_norm=lambda step: 500 if step in (9, 15) else 1),
    ),
    "gradient_blowup, to NaN": lambda: diagnose_fake(
        fake_rollouts(), fake_metrics(not_finite=lambda step: step > 20)
    ),
    "sampler_mismatch": lambda: diagnose_fake(
        fake_rollouts(), fake_metrics(logprob_gap=lambda step: 0.3 if step > 9 else 0.0)
    ),
    "gradient_blowup, at the very end": lambda: diagnose_fake(
        metrics=fake_metrics(1000, not_finite=lambda step: step > 990)
    ),
    "all_fail_groups, that tie halfway": lambda: diagnose_fake(
        metrics=fake_metrics(flat=level(0.98), reward=level(0.5))
    ),
    "all_fail_groups, in one environment": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: not int(r.task) % 4 and scored(0.0) | {"env": "hard", "answer": None})
    ),
    "all_fail_groups": lambda: diagnose_fake(fake_rollouts(rate=level(0.004))),
    "all_pass_groups": lambda: diagnose_fake(fake_rollouts(rate=level(0.999))),
    "truncation": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: r.step > 9 and {"ending": "token_cap"} | scored(0.0))
    ),
    "entropy_collapse": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: scored(float(r.task[-1] in "123")) | saying(r, "x") | {"answer": None})
    ),
    "entropy_collapse, by the metric": lambda: diagnose_fake(
        metrics=fake_metrics(100, entropy=lambda step: 0.9**step, reward=lambda step: 0.3 + step % 2 / 10)
    ),
    "invalid_actions": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: first_move(r, status="malformed"), rate=level(0.3))
    ),
    "repeated_actions": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: {"moves": [r.moves[0]] * 3 + r.moves}, rate=level(0.3))
    ),
    "broken_tasks": lambda: diagnose_fake(
        fake_rollouts(
            lambda r, _: r.task[-1] in "12" and UNSCORED | {"failure": Failure("state", "KeyError")}
        )
    ),
    "broken_tasks, never solved": lambda: diagnose_fake(
        fake_rollouts(
            lambda r, _: int(r.task) < 5 and scored(0.0) | {"answer": None}, tasks=20, rate=level(0.9)
        )
    ),
    "broken_tool": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: r.step > 9 and first_move(r, status="tool_error", result="Error: 503"))
    ),
    "broken_tool, now and then": lambda: diagnose_fake(
        fake_rollouts(
            lambda r, rng: rng.random() < 0.3 and first_move(r, status="tool_error", result="Error: 503")
        )
    ),
    "broken_tool, on a few tasks": lambda: diagnose_fake(
        fake_rollouts(
            lambda r, _: (
                r.task[-1] == "1"
                and first_move(r, status="tool_error", result="KeyError: 'loft' (a bug in the tool)")
            )
        )
    ),
    "broken_tool, as an outage": lambda: diagnose_fake(
        fake_rollouts(
            lambda r, rng: rng.random() < 0.3 and UNSCORED | {"failure": Failure("state", "timed out")}
        )
    ),
    "shallow_env": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: first_move(r, result="Done."), rate=level(0.3))
    ),
    "shallow_env, with tools that are not needed": lambda: diagnose_fake(
        fake_rollouts(
            lambda r, rng: rng.random() < 0.5 and scored(1.0) | {"moves": [Move(r.answer, "", "ok")]}
        )
    ),
    "narrow_tasks": lambda: diagnose_fake(fake_rollouts(tasks=16, rate=level(0.7)), held_out(0.3, 0.2)),
    "harness_sensitivity": lambda: diagnose_fake(fake_rollouts(two_harnesses)),
    "reward_collapse": lambda: diagnose_fake(metrics=fake_metrics(reward=falling)),
    "plateau": lambda: diagnose_fake(fake_rollouts(steps=200, rate=level(0.3))),
    "length_drift": lambda: diagnose_fake(
        fake_rollouts(lambda r, _: {"tokens": 46 if r.step > 15 else 6}, rate=level(0.3))
    ),
}
ONSETS = {
    "truncation": 10,
    "sampler_mismatch": 10,
    "broken_tool": 10,
    "reward_collapse": 12,
    "length_drift": 16,
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_planted_fault_comes_first(name):
    diagnosis = FAULTS[name]()
    first = diagnosis.findings[0]
    assert (first.id, first.caused_by) == (name.partition(",")[0], None)
    assert first.severity != "info" and first.numbers and first.fix
    assert first.onset_step == ONSETS.get(name, first.onset_step) and first.onset_step is not None
    ids = [*diagnosis.passed, *(entry.id for entry in (*diagnosis.findings, *diagnosis.not_checked))]
    assert sorted(ids) == sorted(DETECTORS)


def test_every_id_has_a_planted_fault_and_a_line_in_the_manual():
    assert {name.partition(",")[0] for name in FAULTS} == DETECTORS.keys()
    manual = (ROOT / "docs" / "doctor.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", manual, re.M)) >= DETECTORS.keys()


def test_causes_come_before_their_effects_in_the_detectors_order():
    order = list(DETECTORS)
    assert [(a, b) for a in EFFECTS for b in EFFECTS[a] if order.index(a) > order.index(b)] == []


SOUND = {
    "learning": {},
    "slow": {"rate": lambda step: 0.3 + step / 1000},
    "noisy": {"size": 4, "rate": lambda step: 0.5 + 0.25 * random.Random(step).uniform(-1, 1)},
    "finished": {"rate": lambda step: min(1.0, 0.4 + step / 15)},
    "short": {"steps": 3},
    "groups of one": {"size": 1},
    "a penalty that is never due": {"change": lambda r, _: scored(r.success, overlong=0.0)},
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_run_gets_no_warning(name):
    assert [warning_ids(diagnose_fake(fake_rollouts(**SOUND[name], seed=seed))) for seed in range(8)] == [
        []
    ] * 8


def test_what_only_looks_like_a_fault_gets_no_warning():
    def choices(rollout, _):
        right = "ABCD"[int(rollout.task) % 4]
        return {"answer": right} | saying(rollout, right if rollout.success else "none")

    with_kl = fake_metrics(
        flat=lambda n: n % 3 > 0, not_finite=level(0), grad_norm=lambda n: 1e-2 if n % 3 else 1
    )
    assert (
        warning_ids(diagnose_fake(fake_rollouts(choices)))
        == warning_ids(diagnose_fake(metrics=with_kl))
        == []
    )
    assert warning_ids(diagnose_fake(fake_rollouts(rate=lambda step: step / 30), held_out(1.0, 1.0))) == []


def test_linked_findings_are_one_chain_with_the_exact_setting():
    cut = fake_rollouts(lambda r, _: {"ending": "token_cap"} | scored(0.0))
    diagnosis = diagnose_fake(cut, fake_metrics(grad_norm=level(0)), recipe={"harness.max_turn_tokens": 8})
    links = [(finding.id, finding.caused_by) for finding in diagnosis.findings]
    assert links == [("truncation", None), ("all_fail_groups", "truncation"), ("plateau", "all_fail_groups")]
    truncation, tied, _ = diagnosis.findings
    assert truncation.settings == {"harness.max_turn_tokens": 32} and len(truncation.examples) == 3
    assert "had no gradient" in tied.evidence and not diagnosis.ok


def test_what_begins_later_is_no_cause():
    late = fake_rollouts(lambda r, _: r.step > 17 and {"ending": "token_cap"}, rate=level(0))
    assert {f.id: f.caused_by for f in diagnose_fake(late).findings}["all_fail_groups"] is None


def test_a_late_fault_comes_before_the_ties_that_it_made_worse():
    late = fake_rollouts(
        lambda r, _: r.step > 10 and scored(0.0) | {"answer": None} | first_move(r, status="invalid"),
        size=4,
        rate=level(0.2),
    )
    first, second, *_ = diagnose_fake(late).findings
    assert (first.id, first.onset_step, second.id) == ("invalid_actions", 11, "all_fail_groups")


def test_the_recipe_shapes_the_advice_and_never_the_evidence():
    rollouts = list(fake_rollouts(shaped(0.9), rate=falling))
    told, untold = (
        diagnose_fake(rollouts, recipe=recipe) for recipe in ({"algorithm.divide_by_std": False}, {})
    )
    assert [f.evidence for f in told.findings] == [f.evidence for f in untold.findings]
    assert (told.findings[0].settings, untold.findings[0].settings) == (
        {},
        {"algorithm.divide_by_std": False},
    )


def test_small_advantages_acquit_the_normalisation():
    assert "dense_reward_collapse" not in warning_ids(
        diagnose_fake(fake_rollouts(shaped(0.005), rate=falling))
    )


def test_large_advantages_of_turns_do_not_cancel_in_their_episode():
    def by_turn(rollout, rng):
        changes = shaped(0.9)(rollout, rng)
        moves = [
            replace(move, advantage=sign * 0.9) for move, sign in zip(rollout.moves, (1, -1), strict=True)
        ]
        return changes | {"moves": moves, "advantage": 0.9 if rollout.success else 0.01}

    assert "dense_reward_collapse" in warning_ids(diagnose_fake(fake_rollouts(by_turn, rate=falling)))


def test_one_rollout_for_each_task_is_not_flat_groups():
    diagnosis = diagnose_fake(
        fake_rollouts(lambda r, _: {"step": None}, size=1, rate=level(0)), framework="verifiers"
    )
    gaps = {gap.id: gap.to_log for gap in diagnosis.not_checked}
    assert warning_ids(diagnosis) == [] and "--rollouts-per-example" in gaps["all_fail_groups"]


def test_ten_rows_show_no_trend():
    steep = fake_metrics(10, reward=lambda n: 1 - n / 10, tokens=lambda n: 10**n, entropy=lambda n: 0.1**n)
    diagnosis = diagnose_fake(metrics=steep, framework="trl")
    assert diagnosis.findings == () and not {"reward_collapse", "length_drift", "plateau"} & {
        *diagnosis.passed
    }


def test_a_spread_over_the_batch_says_nothing_of_groups():
    varied, tied = (
        diagnose_fake(metrics=fake_metrics(tied_batch=level(n), reward=level(0.1))) for n in (0, 1)
    )
    assert "all_fail_groups" in {gap.id for gap in varied.not_checked} and "all_fail_groups" in warning_ids(
        tied
    )


def test_an_empty_log_passes_nothing():
    diagnosis = diagnose_fake()
    assert diagnosis.passed == () and all(gap.to_log for gap in diagnosis.not_checked)


@pytest.mark.parametrize(
    ("reply", "expected", "match"),
    [
        ("So \\boxed{1,200}.", "1200", "right"),
        ("The answer is $18.", "Working.\n#### 18", "right"),
        ("answer Paris", "Paris", "right"),
        ("\\boxed{3} or \\boxed{4}", "4", "unclear"),
        ("It is an empty ship.", "Hollow ship", "unclear"),
        ("#### 14", "4", "wrong"),
        ("#### 0.33", "1/3", "unclear"),
    ],
)
def test_a_reply_is_right_or_wrong_only_when_that_is_plain(reply, expected, match):
    def run(success):
        change = {"moves": [Move(reply)], "answer": expected, "step": None} | scored(success)
        return warning_ids(diagnose_fake(fake_rollouts(lambda *_: change, steps=1, size=1)))

    assert ("grader_rejects_correct" in run(0.0), "reward_hacking" in run(1.0)) == (
        match == "right",
        match == "wrong",
    )


def test_memory_is_bounded_and_the_finding_stays(monkeypatch):
    monkeypatch.setattr(groups, "MAX_HELD", 30)
    monkeypatch.setattr(answers, "MAX_KEYS", 30)
    monkeypatch.setattr(tasks, "MAX_TASKS", 30)
    assert warning_ids(FAULTS["reward_hacking, by one script"]())[0] == "reward_hacking"


def all_remedies():
    made = [remedies.drop_channel("style"), *(remedies.raise_limit(cap, 2) for cap in remedies.LIMITS)]
    return [*made, *(value for value in vars(remedies).values() if isinstance(value, remedies.Remedy))]


def test_every_advised_setting_exists():
    from trl import GRPOConfig

    for remedy in all_remedies():
        assert remedy.changes.get("trl", {}).keys() <= {field.name for field in fields(GRPOConfig)}
        for key, value in remedy.changes.get("sapwood", {}).items():
            load_recipe(
                "quickstart", {key: 64 if isinstance(value, remedies.Times | remedies.AtLeast) else value}
            )
