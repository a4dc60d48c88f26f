"""Each framework's names for its metrics, and their translation into the doctor's signals."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sapwood.logs.records import Framework, MetricsRow, Signal
from sapwood.logs.values import to_finite, to_float

RawRow = tuple[int, Mapping[str, Any]]  # a step, and its values under the framework's own keys
_GROUP_SIGNALS: tuple[Signal, ...] = ("all_fail", "all_pass", "flat")


@dataclass(frozen=True)
class Dialect:
    """The keys under which one framework logs."""

    marks: Collection[str]  # keys by which it is recognised
    signals: Mapping[str, Signal]
    channel: str  # a pattern for the keys of the reward's terms, which captures the name
    held_out: str  # a pattern for the keys of held-out scores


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
            "credit/ignores_rewards": "ignores_rewards",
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
        channel=r"(?!)",  # which matches nothing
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
    """Return the framework that logs under these keys, if it is a known one."""
    names = {key.removeprefix("train/") for key in keys}
    for framework, dialect in DIALECTS.items():
        if names.intersection(dialect.marks):
            return framework
    return None


def after_restarts(rows: Iterable[RawRow]) -> dict[int, dict[str, Any]]:
    """Merge rows by step. A step that goes back is a restart, and what came after it is forgotten."""
    steps: dict[int, dict[str, Any]] = {}
    for step, values in rows:
        while steps and next(reversed(steps)) > step:
            steps.popitem()
        steps.setdefault(step, {}).update(values)
    return steps


def parse_metrics(framework: Framework, step: int, logged: Mapping[str, Any]) -> MetricsRow:
    """Translate one step's metrics from the framework's keys."""
    dialect = DIALECTS[framework]
    raw = {key.removeprefix("train/"): value for key, value in logged.items()}
    values = {key: number for key in raw if (number := to_finite(raw[key])) is not None}
    if values.get("episodes/demonstrated") and not values.get("tokens/sampled"):
        # A supervised step says nothing of how the model plays.
        signals: dict[Signal, float] = {}
        channels = {}
    else:
        signals = _signals(framework, raw, values)
        channels = {
            match[1]: value for key, value in values.items() if (match := re.fullmatch(dialect.channel, key))
        }
    # verl logs one score for each data source, and they are averaged.
    held_out = [value for key, value in values.items() if re.fullmatch(dialect.held_out, key)]
    if framework == "sapwood" and not held_out and "eval/reward" in values:
        held_out = [values["eval/reward"]]
    if held_out:
        signals["held_out"] = fmean(held_out)
    return MetricsRow(step, signals, channels)


def _signals(
    framework: Framework, raw: Mapping[str, Any], values: Mapping[str, float]
) -> dict[Signal, float]:
    """Return the signals of training. `values` are those of `raw` that are finite numbers."""
    signal_of = DIALECTS[framework].signals
    signals = {signal_of[key]: value for key, value in values.items() if key in signal_of}
    for key in ("grad_norm", "actor/grad_norm"):
        if key in raw:
            norm = to_float(raw[key])
            if raw[key] is None and framework == "verl":  # whose file logger writes NaN as null
                norm = math.nan
            is_finite = norm is None or math.isfinite(norm)
            signals["not_finite"] = 0.0 if is_finite and not values.get("update/skipped") else 1.0
    if "actions/invalid" in values:
        signals["invalid"] = values["actions/invalid"] + values.get("actions/malformed", 0)
    # Within groups or over the batch, by TRL's version: either way, no spread means that every group tied.
    if "reward_std" in values:
        signals["tied_batch"] = float(values["reward_std"] == 0)
    if {"critic/score/max", "critic/score/min"} <= values.keys():
        signals["tied_batch"] = float(values["critic/score/max"] == values["critic/score/min"])
    if framework == "sapwood" and "reward" in signals and "success" not in signals:
        # With no measure of success, no group can be said to pass or to fail.
        signals.pop("all_fail", None)
        signals.pop("all_pass", None)
    if values.get("groups/too_small") == 1:  # groups of one are no groups
        for signal in _GROUP_SIGNALS:
            signals.pop(signal, None)
    return signals
