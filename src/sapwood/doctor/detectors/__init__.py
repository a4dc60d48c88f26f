"""The checks. A detector's name is its finding's id, and docs/doctor.md states its rule.

It reads `RunStats` and returns a `Detection`, or None if the check passes. If the log cannot tell, it raises
`MissingData`.
"""

from collections.abc import Callable

from sapwood.doctor.detectors import (
    actions,
    environment,
    errors,
    grading,
    no_signal,
    roles,
    shaping,
    symptoms,
    updates,
)
from sapwood.doctor.run_stats import Detection, RunStats

# From cause to effect, and otherwise the environment before the harness before the model.
_IN_ORDER = (
    grading.grader_rejects_correct,
    errors.broken_tool,
    errors.broken_tasks,
    grading.reward_hacking,
    grading.guessable_answers,
    environment.shallow_env,
    environment.narrow_tasks,
    environment.harness_sensitivity,
    updates.sampler_mismatch,
    roles.role_imbalance,
    updates.gradient_blowup,
    shaping.dense_reward_collapse,
    actions.invalid_actions,
    actions.repeated_actions,
    symptoms.length_drift,
    no_signal.truncation,
    no_signal.entropy_collapse,
    shaping.dead_reward,
    no_signal.all_pass_groups,
    no_signal.all_fail_groups,
    symptoms.reward_collapse,
    symptoms.plateau,
)
DETECTORS: dict[str, Callable[[RunStats], Detection | None]] = {
    detector.__name__: detector for detector in _IN_ORDER
}
