"""What to do about each fault, in each framework's own settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sapwood.logs.records import Framework, Signal

# The prefixes of verl's keys.
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"


@dataclass(frozen=True)
class Times:
    """A change that multiplies the setting's present value."""

    factor: float


@dataclass(frozen=True)
class AtLeast:
    """A change that raises the setting to `value`, unless it is that high already."""

    value: float


@dataclass(frozen=True)
class Remedy:
    """The fix for a fault: in words, and as changes to each framework's settings."""

    advice: str
    changes: Mapping[Framework, Mapping[str, Any]] = field(default_factory=dict)
    pointers: Mapping[Framework, str] = field(default_factory=dict)  # where to look, or what else there is
    instead: Mapping[str, "Remedy"] = field(default_factory=dict)  # for a run in which that key is set


_GRADER: Mapping[Framework, str] = {
    "sapwood": (
        "The grader is the environment's verify(), and `sapwood check` tries it on the reference solutions."
    ),
    "trl": "The grader is among reward_funcs.",
    "verl": "The grader is named by custom_reward_function.path, or chosen by the rows' data_source.",
    "verifiers": "The grader is among the Rubric's funcs, with its parser. One that raises is saved as 0.",
    "harbor": "The grader is the task's tests/test.sh.",
}
_TASKS: Mapping[Framework, str] = {
    "trl": "The tasks are train_dataset.",
    "verl": "The tasks are data.train_files.",
    "verifiers": "The tasks are the environment's dataset.",
    "harbor": "Choose them with --include-task-name and --exclude-task-name.",
}
_TOOLS: Mapping[Framework, str] = {
    "sapwood": "`sapwood check` plays the reference solutions through it.",
    "trl": "The tool is among the trainer's tools.",
    "verl": f"The tool is named in {ROLLOUT}.multi_turn.tool_config_path.",
    "verifiers": "The tool is among the environment's tools.",
}
TOKEN_CAPS: Mapping[Framework, str] = {
    "sapwood": "harness.max_turn_tokens",
    "trl": "max_completion_length",
    "verl": "data.max_response_length",
    "verifiers": "--max-tokens",
}
LIMITS: Mapping[Signal, Mapping[Framework, str]] = {
    "token_cap": TOKEN_CAPS,
    "turn_cap": {
        "sapwood": "harness.max_turns",
        "trl": "max_tool_calling_iterations",
        "verl": f"{ROLLOUT}.multi_turn.max_assistant_turns",
        "verifiers": "max_turns",
        "harbor": "--agent-timeout-multiplier",
    },
    "context_limit": {
        "sapwood": "harness.max_context_tokens",
        "trl": "vllm_max_model_length",
        "verl": f"{ROLLOUT}.max_model_len",
        "verifiers": "max_seq_len",
    },
}
_SLOWER: Mapping[Framework, Mapping[str, Any]] = {
    "sapwood": {"learner.lr": Times(0.1)},
    "trl": {"learning_rate": Times(0.1)},
    "verl": {f"{ACTOR}.optim.lr": Times(0.1)},
}

FIX_GRADER = Remedy(
    "Run the grader on an example's reply, and fix how it finds the answer.", pointers=_GRADER
)
TIGHTEN_GRADER = Remedy(
    "Make the grader refuse the examples. Then train again from before the onset.", pointers=_GRADER
)
FIX_CHANNEL = Remedy(
    "Run that reward on a real reply. Loosen it until some earn it, show it in a worked example, "
    "or remove it.",
    pointers=_GRADER,
)
HARDER_TO_GUESS = Remedy(
    "Give the tasks more possible answers, or even out the ones they have.", pointers=_TASKS
)
MEAN_ONLY = Remedy(
    "Dividing by a group's deviation makes any shaping as strong as success, "
    "so a smaller weight will not help.",
    {
        "sapwood": {"algorithm.divide_by_std": False},
        "trl": {"scale_rewards": "none"},
        "verl": {"algorithm.norm_adv_by_std_in_grpo": False},
    },
)
_MATCH_SERVER = Remedy(
    "Start the inference server with a --dtype equal to model.dtype. vLLM and SGLang default to bfloat16, "
    "which rounds a float32 learner's updates away. If the types are equal, check that the server is "
    "not quantised, and that no other run gives it weights."
)
MATCH_SAMPLER = Remedy(
    "Give both the same weights, temperature and number type, with no top-p or top-k.",
    {
        "sapwood": {"model.dtype": "float32", "model.layout": "flat"},
        "trl": {"vllm_importance_sampling_correction": True, "top_p": 1.0, "top_k": 0},
        "verl": {"algorithm.rollout_correction.rollout_is": "token"},
    },
    instead={"sampler.server": _MATCH_SERVER},
)
BOUND_UPDATES = Remedy(
    "Look for outsized rewards in those steps, and bound them.",
    {
        "sapwood": {"algorithm.divide_by_std": True, "learner.max_grad_norm": 1.0, "learner.lr": Times(0.5)},
        "trl": {"max_grad_norm": 1.0, "learning_rate": Times(0.5)},
        "verl": {f"{ACTOR}.grad_clip": 1.0, f"{ACTOR}.optim.lr": Times(0.5)},
    },
)
NORMALISE_BY_ROLE = Remedy(
    "Normalise rewards within each task and role, or bring the roles' rewards to one scale.",
    {"sapwood": {"algorithm.per_role": True, "algorithm.divide_by_std": True}},
)
EASIER_START = Remedy(
    "Check that the tasks can be solved. Then add easier ones or worked examples, or try more often.",
    {
        "sapwood": {"algorithm.group_size": Times(4), "harness.examples": True},
        "trl": {"num_generations": Times(4)},
        "verl": {f"{ROLLOUT}.n": Times(4)},
        "verifiers": {"--rollouts-per-example": Times(4)},
        "harbor": {"--n-attempts": Times(4)},
    },
    {"sapwood": "A first stage of algorithm.name=sft gives the model somewhere to start."},
)
HARDER_TASKS = Remedy("Stop, or move on to harder tasks.", {"sapwood": {"pool.success": [0, 0.9]}}, _TASKS)
EXPLORE = Remedy(
    "Keep the model trying other things, from a checkpoint before the onset.",
    {
        "sapwood": {"rollout.temperature": AtLeast(1.0), "algorithm.kl": AtLeast(0.01)},
        "trl": {"temperature": AtLeast(1.0), "epsilon_high": 0.28, "beta": AtLeast(0.01)},
        "verl": {f"{ACTOR}.clip_ratio_high": 0.28, f"{ACTOR}.entropy_coeff": 0.001},
        "verifiers": {"--temperature": AtLeast(1.0)},
    },
)
TEACH_ACTIONS = Remedy(
    "Compare the examples with what the environment accepts. If they are fair, "
    "show the model the right form.",
    {"sapwood": {"harness.examples": True, "harness.tool_format": "auto"}},
    {
        "sapwood": "If the environment lists its actions, harness.allowed_actions=true allows no others.",
        "trl": "The chat template must match the model's way of calling tools.",
        "verl": f"{ROLLOUT}.multi_turn.format must match the model's way of calling tools.",
        "verifiers": "The environment's system_prompt and few_shot are the places for that.",
    },
)
STOP_LOOPS = Remedy(
    "Check that a result says what changed, or that nothing did. Then make a wasted turn cost something.",
    pointers={
        **_GRADER,
        "sapwood": "A rule in reward.process can, as does the discount of algorithm.name=gigpo.",
    },
)
FIX_TASKS = Remedy(
    "Play the reference solutions of those tasks. Fix or drop the ones that fail.",
    {"sapwood": {"pool.solvable": True}},
    _TASKS,
)
FIX_VERIFIER = Remedy(
    "Make the verifier score every reply, however it is written. If it raises on whole tasks, fix those.",
    pointers=_GRADER,
)
FIX_OUTAGE = Remedy(
    "Fix what raises that error. Meanwhile, try lost episodes again.",
    {"sapwood": {"rollout.retries": AtLeast(3)}, "harbor": {"--max-retries": AtLeast(3)}},
)
FIX_TOOL = Remedy("Call the tool by hand as the examples do, and fix it.", pointers=_TOOLS)
DEEPEN = Remedy(
    "Make results depend on arguments and state, and success on what only they reveal.", pointers=_TOOLS
)
MORE_TASKS = Remedy("Train on more tasks, and more varied ones.", {"sapwood": {"pool.tasks": None}}, _TASKS)
CHOOSE_HARNESS = Remedy(
    "Fix the worse harness before you train, or train in the one that will be used.",
    pointers={"harbor": "It is --agent.", "verifiers": "It is harness.id."},
)
SMALLER_STEPS = Remedy("Go back to a checkpoint before the onset, and take smaller steps.", _SLOWER)
CURB_LENGTH = Remedy(
    "Read the long replies. If they ramble, make length cost something.",
    {
        "sapwood": {"algorithm.overlong": 0.2},
        "trl": {"loss_type": "dr_grpo"},
        "verl": {f"{ACTOR}.use_kl_loss": True},
    },
    {"trl": "trl.rewards.get_soft_overlong_punishment makes such a reward."},
)
READ_SHORT_REPLIES = Remedy(
    "Read the short replies: the model may have found that giving up pays.", pointers=_GRADER
)
LOOK_IN_ORDER = Remedy(
    "Suspect the environment first: do the reference solutions score? Then the harness: "
    "does a stronger model succeed in it? Only then the model, and its learning rate.",
    {
        "sapwood": {"learner.lr": Times(3)},
        "trl": {"learning_rate": Times(3)},
        "verl": {f"{ACTOR}.optim.lr": Times(3)},
    },
    {"sapwood": "`sapwood check` answers the first, and `sapwood eval` the second."},
)


def raise_limit(limit: Signal, factor: int) -> Remedy:
    """Return the remedy that multiplies a limit on tokens or turns."""
    changes = {framework: {key: Times(factor)} for framework, key in LIMITS[limit].items()}
    return Remedy(
        "A cut episode never gives its answer, and a group of them often ties. Raise the limit.", changes
    )


def drop_channel(name: str | None) -> Remedy:
    """Return the remedy for shaping that outweighs success. `name` is the term at fault, if it is known."""
    if name is None:
        return Remedy("Weigh the shaping so that no failure can earn more than a success.", pointers=_GRADER)
    return Remedy(
        f"Remove {name}, or weigh it so that no failure can earn more than a success.",
        {"sapwood": {f"env.channels.{name}": 0}},
        {"trl": "Its weight is in reward_weights.", "verifiers": "Its weight is among the Rubric's weights."},
    )
