"""`rldoctor` on the same runs, with every metric that it has a name for and that they can give."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from sapwood.logs.loader import open_log
from sapwood.logs.records import Rollout

# Its detectors, and the planted causes that each one counts as having named.
COVERS = {
    "advantage_collapse": {"all_fail_groups", "all_pass_groups"},
    "entropy_collapse": {"entropy_collapse"},
    "gradient_pathology": {"gradient_blowup"},
    "length_pathology": {"truncation"},
    "reward_composition": {"dead_reward", "dense_reward_collapse"},
    "reward_hacking": {"reward_hacking"},
}
_NAMES = {
    "step": "step",
    "reward/mean": "reward_mean",
    "eval/success": "eval_score",
    "groups/flat": "zero_var_group_frac",
    "entropy": "entropy",
    "kl": "kl",
    "update/clipped": "pg_clipfrac",
    "grad_norm": "grad_norm",
    "lr": "lr",
    "loss": "policy_loss",
    "ended/token_cap": "response_len_clip_ratio",
    "critic/explained_variance": "value_explained_var",
    "time/step": "time_per_step",
}


@dataclass(frozen=True)
class Opinion:
    first: list[str]  # its gravest warnings. It lists them by the alphabet, so any counts as the first
    mentioned: list[str]  # at any severity. Some of its detectors give no warning in under 150 steps


def rivals_opinion(folder: Path) -> Opinion:
    from rl_doctor import Severity, diagnose, run_from_records

    log, steps = open_log(folder), dict[int | None, list[Rollout]]()
    for rollout in log.rollouts():
        steps.setdefault(rollout.step, []).append(rollout)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    start = [{"step": 0, "eval_score": r.signals["held_out"]} for r in log.metrics if r.step == 0]
    diagnosis = diagnose(
        run_from_records(start + [_record(line, steps.get(line["step"], [])) for line in lines])
    )
    worst, problems = max(diagnosis.worst, Severity.WARNING), diagnosis.problems
    return Opinion([f.detector for f in problems if f.severity == worst], [f.detector for f in problems])


def _record(line: dict[str, Any], rollouts: list[Rollout]) -> dict[str, float]:
    record = {theirs: line.get(ours) for ours, theirs in _NAMES.items()}
    record |= {f"rewards/{key[8:]}/mean": value for key, value in line.items() if key.startswith("channel/")}
    record["group_size"] = line["episodes/count"] / line["groups/count"]
    if rewards := [rollout.reward for rollout in rollouts if rollout.reward is not None]:
        lengths, advantages = [r.tokens or 0 for r in rollouts], [r.advantage or 0 for r in rollouts]
        record |= {"reward_std": pstdev(rewards), "reward_max": max(rewards), "reward_min": min(rewards)}
        record |= {"response_len_mean": fmean(lengths), "response_len_max": max(lengths)}
        record |= {"advantage_mean": fmean(advantages), "advantage_std": pstdev(advantages)}
    return {key: value for key, value in record.items() if value is not None}
