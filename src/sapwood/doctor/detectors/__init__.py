"""A detector reads a chart and gives a sign or None, or raises `Unseen`. Its name is the finding's id.

docs/doctor.md states each one's rule.
"""

from collections.abc import Callable

from sapwood.doctor.detectors import (
    actions,
    environment,
    grading,
    normalisation,
    roles,
    shaping,
    starvation,
    symptoms,
)
from sapwood.doctor.run_stats import Detection, RunStats

# From cause to effect, and otherwise the environment before the harness before the model.
_IN_ORDER = (
    grading.grader_rejects_correct,
    environment.broken_tool,
    environment.broken_tasks,
    grading.reward_hacking,
    grading.guessable_answers,
    environment.shallow_env,
    environment.narrow_tasks,
    environment.harness_sensitivity,
    normalisation.sampler_mismatch,
    roles.role_imbalance,
    normalisation.gradient_blowup,
    shaping.dense_reward_collapse,
    actions.invalid_actions,
    actions.repeated_actions,
    symptoms.length_drift,
    starvation.truncation,
    starvation.entropy_collapse,
    shaping.dead_reward,
    starvation.all_pass_groups,
    starvation.all_fail_groups,
    symptoms.reward_collapse,
    symptoms.plateau,
)
DETECTORS: dict[str, Callable[[RunStats], Detection | None]] = {
    detector.__name__: detector for detector in _IN_ORDER
}
