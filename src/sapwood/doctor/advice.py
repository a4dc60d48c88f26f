"""Advice in each framework's own words: how to apply a remedy, and how to log what a check lacked."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sapwood.doctor.remedies import ACTOR, ROLLOUT, AtLeast, Remedy, Times
from sapwood.doctor.run_stats import DataKind
from sapwood.logs.records import Framework
from sapwood.logs.values import to_finite


@dataclass(frozen=True)
class Gap:
    """Why a check could not be made, and how to log what it needs."""

    reason: str
    to_log: Mapping[Framework, str] = field(default_factory=dict)
    otherwise: str = ""  # for any other framework


_DUMPS: Mapping[Framework, str] = {
    "sapwood": "Give the run's folder, with its episodes.",
    "trl": "Set log_completions=True, and give the output folder.",
    "verl": "Set trainer.rollout_data_dir, and give it with --with.",
}
_TRAINER = "Give the trainer's metrics too, with --with."
GAPS: Mapping[DataKind, Gap] = {
    "rewards": Gap(
        "The log has no rewards.",
        {"harbor": "Give the folder of the trial or the job, which has result.json."},
        "Name their field with --field reward=NAME.",
    ),
    "success": Gap(
        "The rewards are on no scale that shows which episodes succeeded.",
        otherwise="Log a 0 or 1 for that, and name it with --field success=NAME.",
    ),
    "ids": Gap(
        "All episodes begin alike, so tasks cannot be told apart.",
        otherwise="Log an id for each, and name it with --field task=NAME.",
    ),
    "episodes": Gap("The log has no episodes.", _DUMPS),
    "answers": Gap(
        "No reply could be compared with a short expected answer.",
        {
            "sapwood": (
                "Define the environment's expected(task). `sapwood check` tries the verifier without one."
            ),
            "trl": 'Call log_extra("answer", answer) in a reward function.',
            "verl": "Fill the rows' reward_model.ground_truth, which dumps have as gts.",
            "verifiers": "Give the dataset a column `answer`.",
            "harbor": "Run the tasks with --agent oracle, which should solve them all.",
        },
        "Name its field with --field answer=NAME.",
    ),
    "groups": Gap(
        "The log does not show several scored attempts at one task.",
        {
            **_DUMPS,
            "sapwood": "Set algorithm.group_size, or eval.samples, to 2 or more.",
            "verifiers": "Set --rollouts-per-example to 2 or more.",
            "harbor": "Set --n-attempts to 2 or more, and give the job's folder.",
        },
        "Name the field that they share with --field group=NAME.",
    ),
    "channels": Gap(
        "The log does not give success apart from the other rewards.",
        {
            "trl": "Give each part as one of reward_funcs, with `correct` or `accuracy` in the name of one.",
            "verl": "Return a dict with `acc` from the reward function, and set trainer.rollout_data_dir.",
            "verifiers": "Give each part as one of the Rubric's funcs.",
            "harbor": "Write each part to /logs/verifier/reward.json.",
        },
        "This format has no place for them.",
    ),
    "endings": Gap(
        "The log does not say why episodes ended.",
        {
            "trl": "Give trainer_state.json of a newer TRL, which logs completions/clipped_ratio.",
            "verl": "Give the console or file log too, with --with.",
            "verifiers": "A newer verifiers saves is_truncated.",
            "harbor": "Give the folder of the trial or the job, which has result.json.",
        },
        "Name that field with --field finish_reason=NAME.",
    ),
    "moves": Gap(
        "The log shows no actions with their results.",
        {
            "sapwood": _DUMPS["sapwood"],
            "trl": "Set log_completions=True, with tools and a data set of messages.",
            "verl": (
                "Dumps flatten the turns. Save each rollout's messages as JSON Lines from the agent loop."
            ),
        },
        "Log each episode as messages, with the tools' results.",
    ),
    "entropy": Gap(
        "The log has neither entropy nor groups of episodes.",
        {"trl": "A newer TRL logs entropy.", "verl": f"Set {ACTOR}.calculate_entropy=True."},
        "Log several attempts at each task.",
    ),
    "gradients": Gap("The log has no gradient norms.", otherwise=_TRAINER),
    "logprobs": Gap(
        "The log does not compare the sampler's log-probs with the learner's.",
        {
            "sapwood": "They are measured in each update, and there was none.",
            "trl": "With use_vllm=True, set vllm_importance_sampling_correction=True.",
            "verl": f"Set {ROLLOUT}.calculate_log_probs=True.",
        },
        _TRAINER,
    ),
    "lengths": Gap("The log has no lengths of replies.", _DUMPS),
    "held_out": Gap(
        "Tasks have come many times, and there is no late held-out score to tell if that harms.",
        {
            "sapwood": "Set eval.every.",
            "trl": "Give an eval_dataset, and set eval_steps.",
            "verl": "Set trainer.test_freq.",
        },
        _TRAINER,
    ),
    "harnesses": Gap(
        "The log does not have the same tasks in two harnesses.",
        {
            "sapwood": "Run `sapwood eval` with each [harness], and give the second folder with --with.",
            "harbor": "Run the job with a second --agent, and give it with --with.",
            "verifiers": "Run it with a second harness.id, and give that with --with.",
        },
        "Log both as JSON Lines, and name the field with --field harness=NAME.",
    ),
    "training": Gap(
        "This is an evaluation, with no training steps.",
        {"other": "If it has steps, name their field with --field step=NAME."},
        "Give the log of a training run.",
    ),
    "steps": Gap(
        "There are too few logged steps to tell a trend from noise.",
        {"trl": "Set logging_steps=1, or train for longer."},
        "Train for longer.",
    ),
    "updates": Gap("Too few steps had a gradient.", otherwise="Train for longer, once there is a signal."),
    "tasks": Gap("There are too few tasks or episodes to tell.", otherwise="Log more of them."),
    "revisits": Gap(
        "Episodes are scored, but too few tasks have come often enough to tell if one can never be solved.",
        {"sapwood": "`sapwood check` plays each task's reference solution."},
        "Log at least three passes over the tasks.",
    ),
}


def how_to_log(kind: DataKind, framework: Framework) -> str:
    gap = GAPS[kind]
    return gap.to_log.get(framework, gap.otherwise)


def advise(remedy: Remedy, framework: Framework, current: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the fix in words, and those of its settings that come to exact values.

    `current` has the run's settings, as far as they are known. A change that is made already is left out.
    """
    for key, alternative in remedy.instead.items():
        if current.get(key):
            remedy = alternative
            break
    settings = {}
    relative = []  # sentences for the changes whose present value is not known
    for key, change in remedy.changes.get(framework, {}).items():
        value = to_finite(current.get(key))
        if isinstance(change, Times):
            if value is None:
                relative.append(f"Multiply {key} by {change.factor:g}.")
            else:
                scaled = value * change.factor
                settings[key] = round(scaled) if isinstance(current[key], int) else float(f"{scaled:.3g}")
        elif isinstance(change, AtLeast):
            if value is None:
                relative.append(f"Keep {key} at {change.value:g} or more.")
            elif value < change.value:
                settings[key] = change.value
        elif key not in current or current[key] != change:
            settings[key] = change

    sentences = [remedy.advice]
    if settings:
        assignments = [_assignment(key, setting, framework) for key, setting in settings.items()]
        sentences.append(f"Set {' and '.join(assignments)}.")
    sentences += relative
    if framework in remedy.pointers:
        sentences.append(remedy.pointers[framework])
    return " ".join(sentences), settings


def _assignment(key: str, value: Any, framework: Framework) -> str:
    """Write a setting as the framework takes it: a Python keyword, a --set, a flag or an override."""
    if framework == "trl":
        return f"{key}={value!r}"
    if framework == "sapwood" and not isinstance(value, str):
        return f"{key}={json.dumps(value, separators=(',', ':'))}"
    if key.startswith("--"):
        return f"{key} {value}"
    return f"{key}={value}"
