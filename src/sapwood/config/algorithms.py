"""An algorithm is a sampling plan, a credit rule and a loss. A name is a preset of these and their options.

docs/methods.md gives each one's formula. An option reaches the pieces that have a parameter of its name.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from sapwood.config.base import Count, Decay, NonNegative, Positive, Settings, Share, Whole, is_user_code
from sapwood.core.errors import InputError, suggest
from sapwood.core.plugins import installed, load_installed

Aggregation = Literal["token_mean", "sequence_mean", "constant"]
Singleton = Literal["zero", "raw"]

PRESETS: Mapping[str, Mapping[str, Any]] = {
    "reinforce": {"credit": "reinforce"},
    "rloo": {"credit": "rloo"},
    "grpo": {},
    "dr_grpo": {"divide_by_std": False, "aggregation": "constant"},
    "dapo": {"plan": "refill", "clip_high": 0.28, "dual_clip": 3.0, "overlong": 0.2, "minibatches": 2},
    "gspo": {
        "loss": "gspo",
        "clip": 3e-4,
        "clip_high": 4e-4,
        "aggregation": "sequence_mean",
        "minibatches": 2,
    },
    "cispo": {"loss": "cispo", "clip": 1.0, "clip_high": 0.2, "minibatches": 2},
    "ppo": {"credit": "gae", "epochs": 2},
    "sft": {"plan": "demonstrations", "credit": "successes", "loss": "likelihood"},
    "expert_iteration": {"credit": "successes", "loss": "likelihood"},
    "dpo": {"credit": "pairs", "loss": "dpo", "aggregation": "sequence_mean"},
    "eto": {"plan": "expert", "credit": "pairs", "loss": "dpo", "aggregation": "sequence_mean"},
    "gigpo": {"credit": "gigpo", "gamma": 0.95},
    "tree_grpo": {"plan": "tree", "credit": "tree"},
    "spa": {"credit": "spa", "lam": 0.95, "epochs": 2},
    "signbalance": {"credit": "signbalance", "epochs": 2},
    "grpo_roc": {"plan": "roc", "clip_high": 0.28},
    "canopy": {"plan": "adaptive", "kl": 1e-4},
    "sao": {
        "credit": "sao",
        "loss": "gated",
        "clip": 0.3,
        "clip_high": 5.0,
        "tasks_per_step": 32,
        "group_size": 1,
    },
}
CRITIC_PRESETS: Mapping[str, Mapping[str, Any]] = {
    "sao": {"lr_factor": 5.0, "warmup_steps": 10, "freeze_attention": True}
}

_COMPARING_PLANS = {"refill", "roc", "tree", "retry", "adaptive", "joint"}
_COMPARING_CREDITS = set("grpo turns roles rloo gigpo tree signbalance pairs dr_mas magrpo".split())
_FOR_DEMONSTRATIONS = {"credit": ("successes", "pairs"), "loss": ("likelihood", "dpo")}


class AlgorithmSettings(Settings):
    name: str = "grpo"
    plan: str = "groups"
    credit: str = "grpo"
    loss: str = "clip"
    auxiliary: str | None = None

    # Read by the loop, whatever the pieces.
    tasks_per_step: Count = 4
    group_size: Count = 8
    truncated: Literal["score", "drop"] = "score"
    aggregation: Aggregation = "token_mean"
    kl: NonNegative = 0.0
    epochs: Count = 1
    minibatches: Count = 1
    overlong: Share = 0.0
    per_role: bool = True
    shuffle_rewards: bool = False
    staleness: Whole = 0
    overdue: Literal["drop", "wait"] = "drop"
    importance: Literal["auto", "token", "sequence", "none"] = "auto"
    importance_cap: Annotated[float, Field(ge=1)] = 2.0

    # Of the plans.
    refills: Whole = 3
    oversample: Count = 2
    trees: Count = 2
    fork_rounds: Count = 1
    useful_share: Decay = 0.8
    max_group_size: Annotated[int, Field(ge=2, strict=True)] = 32
    demonstrations: str | None = None
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    max_distance: Positive = 0.2
    keep_easy: Share = 0.1
    prediction_prompt: Annotated[str, Field(min_length=1)] = "Predict the result."
    prediction_tokens: Count = 64
    label_weights: bool = True
    guidelines: Whole = 3
    simulator: Literal["policy", "frozen"] = "policy"
    replay_share: Share = 0.25
    shown: Count = 2
    phase_steps: Whole = 5
    detect_until: Share = 0.9
    detect_again: Share = 0.4
    probes: Whole = 64
    if_unfit: Literal["stop", "warn"] = "stop"

    # Of the credit rules.
    divide_by_std: bool = True
    separate_channels: bool = False
    singleton: Singleton = "zero"
    gamma: Share = 1.0
    lam: Share = 1.0
    whiten: bool = True
    baseline_decay: Decay = 0.9
    step_weight: NonNegative = 1.0
    anchor_similarity: Share = 1.0
    episode_statistics: Literal["per_step", "per_episode"] = "per_step"
    invalid_penalty: NonNegative = 0.01
    grounding: NonNegative = 0.05
    keep_residual: bool = True
    keep_per_task: Count = 4
    segment_turns: Whole = 0

    # Of the losses.
    clip: Positive = 0.2
    clip_high: Positive | None = None
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    beta: Positive = 0.1

    # Of the auxiliary objective.
    auxiliary_every: Count = 4
    auxiliary_weight: Positive = 1.0
    shuffle_labels: bool = False

    @model_validator(mode="before")
    @classmethod
    def _start_from_the_preset(cls, values: Any) -> Any:
        if isinstance(values, str):
            values = {"name": values}
        if not isinstance(values, dict) or not isinstance(name := values.get("name", "grpo"), str):
            return values
        if name not in (names := algorithm_names()):
            raise ValueError(f"there is no algorithm {name}. {suggest(name.lower(), names)}".rstrip("."))
        offline = {"plan": "demonstrations"} if name == "dpo" and values.get("demonstrations") else {}
        return {**preset_of(name), **offline, **values}

    @model_validator(mode="after")
    def _mean_something(self) -> Self:
        if conflict := next(self._conflicts(), None):
            raise ValueError(conflict)
        return self

    @property
    def episodes_per_step(self) -> int:
        return self.tasks_per_step * self.group_size

    @property
    def label(self) -> str:
        """Its name, and any piece that is not the name's own."""
        own = AlgorithmSettings(name=self.name)
        keys = ("plan", "credit", "loss", "auxiliary")
        changed = [f"{key} {piece}" for key in keys if (piece := getattr(self, key)) != getattr(own, key)]
        return ", ".join([self.name, *changed])

    def _conflicts(self) -> Iterator[str]:
        plan, credit, loss = self.plan, self.credit, self.loss
        compares = credit in _COMPARING_CREDITS and plan not in ("demonstrations", "expert")
        if self.group_size < 2 and (plan in _COMPARING_PLANS or compares):
            piece = credit if compares else f"the plan {plan}"
            yield f"{piece} compares the episodes of a task; set algorithm.group_size to 2 or more"
        if credit == "tree" and plan not in ("tree", "retry") and not is_user_code(plan):
            yield "algorithm.credit=tree compares the branches of an episode; set algorithm.plan=tree"
        if plan == "tree" and self.group_size < self.trees * (1 + self.fork_rounds):
            yield (
                f"{self.trees} trees that fork in {self.fork_rounds} rounds have more than {self.group_size} "
                "leaves; raise algorithm.group_size, or lower algorithm.trees or algorithm.fork_rounds"
            )
        if loss == "dpo" and credit != "pairs" and not is_user_code(credit):
            yield "algorithm.loss=dpo needs a winner and a loser; set algorithm.credit=pairs"
        if loss == "dpo" and self.aggregation != "sequence_mean":
            yield "algorithm.loss=dpo is a mean over pairs; set algorithm.aggregation=sequence_mean"
        if plan in ("demonstrations", "expert"):
            for key, fitting in _FOR_DEMONSTRATIONS.items():
                if (piece := getattr(self, key)) not in fitting and not is_user_code(piece):
                    yield (
                        f"algorithm.{key}={piece} is for the model's own samples, and the plan {plan} gives "
                        f"demonstrations; set algorithm.{key} to {' or '.join(fitting)}"
                    )
        if plan == "demonstrations" and credit == "pairs" and not self.demonstrations:
            yield "reference solutions have no losers; name a file of preferences in algorithm.demonstrations"
        if self.staleness and plan in ("adaptive", "echoverse", "imagine", "seal", "propose", "spyrl"):
            yield f"the plan {plan} works on a whole step's episodes at once; set algorithm.staleness=0"
        if plan == "imagine" and credit != "roles" and not is_user_code(credit):
            yield "the plan imagine gives episodes of two roles; set algorithm.credit=roles"
        if credit == "magrpo" and not self.per_role:
            yield "magrpo follows each player down the tree; set algorithm.per_role=true"
        if plan == "spyrl" and self.detect_until <= 1 - self.detect_again:
            yield "a phase would end as it began; raise algorithm.detect_until or algorithm.detect_again"
        if loss == "gated" and self.importance in ("token", "sequence"):
            yield "algorithm.loss=gated has an importance weight of its own; set algorithm.importance=auto"
        if self.minibatches > (self.episodes_per_step if plan == "demonstrations" else self.tasks_per_step):
            yield "a minibatch holds whole groups; lower algorithm.minibatches to algorithm.tasks_per_step"


class CriticSettings(Settings):
    """Also of SPA's progress estimator."""

    lr: Positive | None = None
    lr_factor: Positive = 10.0  # of the policy's rate: it has a new job to learn
    warmup_steps: Whole | Literal["epoch"] = 2
    epochs: Count = 2
    clip: Positive = 0.5
    freeze_attention: bool = False

    @model_validator(mode="before")
    @classmethod
    def _name_both_kinds_of_warm_up(cls, values: Any) -> Any:
        if (
            isinstance(values, dict)
            and isinstance(word := values.get("warmup_steps"), str)
            and word != "epoch"
        ):
            raise ValueError(f"critic.warmup_steps cannot be {word!r:.40}; give a number of steps, or epoch")
        return values


def algorithm_names() -> list[str]:
    return list({**PRESETS, **installed("algorithms")})


def preset_of(name: str) -> Mapping[str, Any]:
    if name in PRESETS or name not in installed("algorithms"):
        return PRESETS.get(name, {})
    if not isinstance(preset := load_installed("algorithms", name), Mapping):
        raise InputError(
            f"The installed algorithm {name} is no dict of keys of [algorithm]. Mend its package."
        )
    return preset
