"""Each framework's names for its metrics."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sapwood.logs.records import Framework, Reading, Signal
from sapwood.logs.values import number, raw_number

Line = tuple[int, Mapping[str, Any]]  # a step, and its values under the framework's own keys
_OF_GROUPS = ("all_fail", "all_pass", "flat")


@dataclass(frozen=True)
class Dialect:
    marks: Collection[str]  # keys that give it away
    signals: Mapping[str, Signal]
    channel: str  # these are patterns
    held_out: str


DIALECTS: dict[Framework, Dialect] = {
    "sapwood": Dialect(
        ("groups/flat",),
        {
            "reward/mean": "reward",
            "channel/success": "success",
            "groups/all_fail": "all_fail",
            "groups/all_pass": "all_pass",
            "groups/flat": "flat",
            "ended/token_cap": "token_cap",
            "ended/turn_cap": "turn_cap",
            "ended/context_limit": "context_limit",
            "episodes/turns": "turns",
            "actions/tool_error": "tool_error",
            "entropy": "entropy",
            "kl": "kl",
            "grad_norm": "grad_norm",
            "logprob_gap/mean": "logprob_gap",
        },
        channel=r"channel/(.+)",
        held_out=r"eval/success",
    ),
    "verl": Dialect(
        ("critic/score/mean", "actor/pg_loss", "actor/grad_norm", "response_length/mean"),
        {
            "critic/score/mean": "reward",
            "response_length/mean": "tokens",
            "response_length/max": "longest",
            "response_length/clip_ratio": "token_cap",
            "response/aborted_ratio": "unscored",
            "actor/entropy_loss": "entropy",
            "actor/entropy": "entropy",
            "actor/kl_loss": "kl",
            "actor/grad_norm": "grad_norm",
            "training/rollout_probs_diff_mean": "prob_gap",
        },
        channel=r"(?!)",
        held_out=r"val-core/.+/mean@\d+|val/test_score/.+",
    ),
    "trl": Dialect(
        ("reward_std", "frac_reward_zero_std", "completion_length", "completions/mean_length"),
        {
            "reward": "reward",
            "frac_reward_zero_std": "flat",
            "completion_length": "tokens",
            "completions/mean_length": "tokens",
            "completions/max_length": "longest",
            "completions/clipped_ratio": "token_cap",
            "tools/failure_frequency": "tool_error",
            "entropy": "entropy",
            "kl": "kl",
            "grad_norm": "grad_norm",
            "sampling/sampling_logp_difference/mean": "logprob_gap",
        },
        channel=r"rewards/(.+?)(?:/mean)?(?<!/std)",
        held_out=r"eval[_/]reward",
    ),
}


def dialect_of(keys: Iterable[str]) -> Framework | None:
    plain = {key.removeprefix("train/") for key in keys}
    return next((name for name, dialect in DIALECTS.items() if plain.intersection(dialect.marks)), None)


def after_restarts(lines: Iterable[Line]) -> dict[int, dict[str, Any]]:
    """By step. A step that goes back is a restart, and what it does again is forgotten."""
    steps: dict[int, dict[str, Any]] = {}
    for step, values in lines:
        while steps and next(reversed(steps)) > step:
            steps.popitem()
        steps.setdefault(step, {}).update(values)
    return steps


def reading(framework: Framework, step: int, raw: Mapping[str, Any]) -> Reading:
    dialect = DIALECTS[framework]
    signals = dict[Signal, float]()
    channels = {}
    held_out = []
    named = {key.removeprefix("train/"): value for key, value in raw.items()}
    values = {key: value for key in named if (value := number(named[key])) is not None}
    for key, value in values.items():
        if key in dialect.signals:
            signals[dialect.signals[key]] = value
        if match := re.fullmatch(dialect.channel, key):
            channels[match[1]] = value
        elif re.fullmatch(dialect.held_out, key):
            held_out.append(value)
    if framework == "sapwood" and not held_out and "eval/reward" in values:
        held_out.append(values["eval/reward"])
    for key in named.keys() & {"grad_norm", "actor/grad_norm"}:
        norm = math.nan if named[key] is None and framework == "verl" else raw_number(named[key])
        signals["not_finite"] = float(not math.isfinite(norm or 0) or bool(values.get("update/skipped")))
    if "actions/invalid" in values:
        signals["invalid"] = values["actions/invalid"] + values.get("actions/malformed", 0)
    # Within groups or over the batch, by TRL's version: either way, no spread means that every group tied.
    if "reward_std" in values:
        signals["tied_batch"] = float(values["reward_std"] == 0)
    if {"critic/score/max", "critic/score/min"} <= values.keys():
        signals["tied_batch"] = float(values["critic/score/max"] == values["critic/score/min"])
    if framework == "sapwood" and "reward" in signals and "success" not in signals:
        signals.pop("all_fail", None)
        signals.pop("all_pass", None)
    if values.get("groups/too_small") == 1:  # groups of one are no groups
        signals = {name: value for name, value in signals.items() if name not in _OF_GROUPS}
    if values.get("episodes/demonstrated") and not values.get("tokens/sampled"):
        signals, channels = {}, {}  # a step of imitation says nothing of the model's play
    return Reading(step, signals | ({"held_out": fmean(held_out)} if held_out else {}), channels)
