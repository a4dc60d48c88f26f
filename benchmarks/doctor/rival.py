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
class RivalResult:
    """The detectors of `rldoctor` that fired on one run."""

    first: list[str]  # its gravest warnings. It lists them by the alphabet, so any counts as the first
    mentioned: list[str]  # at any severity. Some of its detectors give no warning in under 150 steps


def run_rival(folder: Path) -> RivalResult:
    from rl_doctor import Severity, diagnose, run_from_records

    log = open_log(folder)
    rollouts_by_step: dict[int | None, list[Rollout]] = {}
    for rollout in log.rollouts():
        rollouts_by_step.setdefault(rollout.step, []).append(rollout)
    records = [{"step": 0, "eval_score": row.signals["held_out"]} for row in log.metrics if row.step == 0]
    for line in map(json.loads, (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()):
        records.append(_record(line, rollouts_by_step.get(line["step"], [])))
    diagnosis = diagnose(run_from_records(records))
    worst = max(diagnosis.worst, Severity.WARNING)
    return RivalResult(
        first=[problem.detector for problem in diagnosis.problems if problem.severity == worst],
        mentioned=[problem.detector for problem in diagnosis.problems],
    )


def _record(line: dict[str, Any], rollouts: list[Rollout]) -> dict[str, float]:
    record = {theirs: line.get(ours) for ours, theirs in _NAMES.items()}
    for key, value in line.items():
        if key.startswith("channel/"):
            record[f"rewards/{key.removeprefix('channel/')}/mean"] = value
    record["group_size"] = line["episodes/count"] / line["groups/count"]
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    if rewards:
        lengths = [rollout.tokens or 0 for rollout in rollouts]
        advantages = [rollout.advantage or 0 for rollout in rollouts]
        record |= {"reward_std": pstdev(rewards), "reward_max": max(rewards), "reward_min": min(rewards)}
        record |= {"response_len_mean": fmean(lengths), "response_len_max": max(lengths)}
        record |= {"advantage_mean": fmean(advantages), "advantage_std": pstdev(advantages)}
    return {key: value for key, value in record.items() if value is not None}
