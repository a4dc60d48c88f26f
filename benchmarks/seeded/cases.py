"""Short runs that cover every algorithm. Each is a change to recipe.toml."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
RECIPE = HERE / "recipe.toml"
STORED = HERE.parents[1] / "tests" / "data" / "seeded"
UNTRAINED = str(STORED / "model")
PROPOSER = str(STORED / "proposer")
PINNED = STORED / "results.json"


def own(name: str) -> str:
    return f"{HERE / 'own.py'}:{name}"


def algorithm(**keys: Any) -> dict[str, Any]:
    return {f"algorithm.{key}": value for key, value in keys.items()}


def harness(**keys: Any) -> dict[str, Any]:
    return {f"harness.{key}": value for key, value in keys.items()}


VAULT = own("Vault")
PARITY = own("Parity")
HAGGLE = own("Haggle")
SPY = {"name": "spy", "players": 3, "facts": 2, "words": 2}


@dataclass(frozen=True)
class Case:
    overrides: dict[str, Any]
    env: str | dict[str, Any] = VAULT  # its name, or all of [env]
    model: str = "tiny"  # a stored one where a warm start would be slow
    stop_after: int | None = None  # the step after which it is interrupted, and then resumed
    # The sampler's batches depend on the timing of threads, and with them the last bits of its log-probs.
    # A run repeats to the last bit only if its loss does not read those.
    exact: bool = True


FREE_TEXT = harness(allowed_actions=False, max_turn_tokens=2)
FREE_CALLS = harness(allowed_actions=False)
WARM_UP = {"critic.warmup_steps": 1}
PREFERENCES = algorithm(demonstrations=str(HERE / "preferences.jsonl"), tasks_per_step=1, group_size=2)
TRANSITIONS = algorithm(auxiliary="transitions", auxiliary_every=2)
SEAL = algorithm(plan="seal") | {"layers": [{"kind": "hints"}]}
IMAGINE = algorithm(plan="imagine", credit="roles", prediction_tokens=4) | FREE_CALLS
SPYRL = algorithm(plan="spyrl", credit="spyrl", tasks_per_step=2, group_size=2) | harness(examples=False)

PRESETS = {
    name: Case(algorithm(name=name))
    for name in "reinforce rloo grpo dr_grpo dapo gspo cispo sft expert_iteration dpo gigpo tree_grpo".split()
} | {
    "signbalance": Case(algorithm(name="signbalance")),
    "grpo_roc": Case(algorithm(name="grpo_roc")),
    "canopy": Case(algorithm(name="canopy", useful_share=0.7)),
    "ppo": Case(algorithm(name="ppo") | WARM_UP),
    "spa": Case(algorithm(name="spa") | WARM_UP),
    "sao": Case(algorithm(name="sao") | WARM_UP, exact=False),
    "eto": Case(algorithm(name="eto") | {"steps": 4}),
}

UPDATES = {
    "kl": Case(algorithm(kl=0.5)),
    "minibatches": Case(algorithm(minibatches=2, epochs=2, clip=0.02, dual_clip=1.01)),
    "micro-batches": Case(algorithm(name="gspo") | {"learner.micro_batch_tokens": 100}),
    "schedule": Case({"learner": {"schedule": "cosine", "warmup_steps": 1, "weight_decay": 0.1}, "seed": 7}),
    "importance": Case(
        algorithm(importance="sequence", epochs=2) | {"rollout.temperature": 1.3}, exact=False
    ),
    "lora": Case(algorithm(kl=0.5) | {"model.lora_rank": 2}),
    "lora-critic": Case(
        algorithm(name="ppo") | WARM_UP | {"model.lora_rank": 2, "learner.gradient_checkpointing": True}
    ),
    "critic-epoch": Case(
        algorithm(name="ppo", whiten=False, gamma=0.9, lam=0.9, tasks_per_step=5)
        | {"critic.warmup_steps": "epoch", "reward.assertion_scale": 2}
    ),
    # With more than one episode in play, timing decides which weights draw each token.
    "staleness": Case(algorithm(staleness=2, overdue="wait") | {"rollout.concurrency": 1}, exact=False),
    "flat": Case({"model.layout": "flat"}),
    "stages": Case(
        algorithm(kl=0.5)
        | {"steps": 4, "stages": [{"steps": 1, "algorithm": {"name": "sft"}, "learner": {"lr": 1e-4}}]}
    ),
}

REWARDS = {
    "turns": Case(algorithm(credit="turns") | {"reward.process": own("no_repeats")}),
    "channels": Case(algorithm(separate_channels=True), {"name": VAULT, "channels": {"looked": 0.5}}),
    "turn-weights": Case({"reward.turn_weights": own("later_is_heavier")}),
    "gigpo-options": Case(algorithm(name="gigpo", episode_statistics="per_episode", anchor_similarity=0.7)),
    "truncated": Case(algorithm(truncated="drop", singleton="raw") | harness(max_turns=2)),
    "overlong": Case(algorithm(overlong=0.5) | FREE_TEXT, PARITY, UNTRAINED),
    "reward-function": Case(
        FREE_TEXT, {"name": own("odd_bytes"), "tasks": str(HERE / "words.csv")}, UNTRAINED
    ),
    "judge": Case(
        {"reward": {"rubric": ["It looks first."], "judge": UNTRAINED, "draws": 2, "turn_weights": "judge"}}
        | algorithm(name="rloo", tasks_per_step=2, group_size=2)
    ),
}

PLANS = {
    "retry": Case(algorithm(name="dpo", plan="retry", segment_turns=1)),
    "tree-replayed": Case(
        algorithm(name="tree_grpo", group_size=6, fork_rounds=2) | FREE_TEXT, PARITY, UNTRAINED
    ),
    "roc-malformed": Case(algorithm(name="grpo_roc") | FREE_CALLS),
    "sft-file": Case(algorithm(name="sft") | PREFERENCES),
    "dpo-file": Case(algorithm(name="dpo") | PREFERENCES),
    "seal": Case(SEAL),
    "imagine": Case(IMAGINE),
    "imagine-frozen": Case(IMAGINE | algorithm(simulator="frozen")),
    "predict": Case(
        algorithm(plan="predict", embedder=UNTRAINED, prediction_tokens=2, max_distance=0.8), model=UNTRAINED
    ),
    "echoverse": Case(algorithm(plan="echoverse") | harness(max_turn_tokens=16), own("Lamps"), UNTRAINED),
    "transitions": Case(TRANSITIONS),
}

PLACEBOS = {
    "shuffle-rewards": Case(algorithm(name="gigpo", shuffle_rewards=True)),
    "shuffle-transitions": Case(TRANSITIONS | algorithm(shuffle_labels=True)),
    "shuffle-seal": Case(SEAL | algorithm(shuffle_labels=True)),
}

ENVIRONMENTS = {
    "directory": Case(FREE_CALLS, {"name": "directory", "hops": 1}),  # its warm start takes many steps
    "weaning": Case({"layers": [{"kind": "note", "text": "Look first.", "wean": True}]}),
    "layers": Case(
        {"layers": [{"kind": "start", "leave": 1, "share": 0.5}, {"kind": "errors", "rate": 0.3}]}
    ),
    "mix": Case({}, {"mix": {"vault": {"name": VAULT, "weight": 2}, "haggle": {"name": HAGGLE}}}, UNTRAINED),
    "pool": Case({"pool": {"solvable": True, "success": [0.1, 0.9], "rollouts": 4, "tasks": 5}}),
    "evaluations": Case({"eval": {"tasks": 3, "samples": 2, "every": 2}}),
    "worker": Case({"rollout.isolation": "auto"}),
}

HARNESSES = {
    "asides": Case(harness(plan_tokens=2, context="summary", window=1, aside_tokens=2, retries=1)),
    "reflexion": Case(harness(search="reflexion", attempts=2, aside_tokens=2) | algorithm(tasks_per_step=2)),
    "memory": Case(
        harness(memory="rewrite", chunk_tokens=60, memory_tokens=2, examples=False)
        | algorithm(tasks_per_step=2, group_size=8),
        {"name": "recall", "lines": 4, "facts": 2},
        UNTRAINED,
    ),
    "function": Case(harness(function=own("agent")) | FREE_TEXT, PARITY, UNTRAINED),
}

TEAMS = {
    "dr_mas": Case(algorithm(credit="dr_mas"), HAGGLE),
    "one-baseline": Case(algorithm(per_role=False), HAGGLE),
    "own-weights": Case(
        algorithm(kl=0.5) | {"roles.seller.weights": "own", "roles.buyer.weights": "adapter"}, HAGGLE
    ),
    "frozen-role": Case({"roles.buyer.weights": "frozen"}, HAGGLE),
    "magrpo": Case(
        algorithm(plan="joint", credit="magrpo", loss="likelihood", aggregation="constant", gamma=0.9)
        | algorithm(tasks_per_step=2, group_size=3)
        | harness(examples=False)
        | {"roles.left.weights": "adapter"},
        "errand",
        UNTRAINED,
    ),
    "spiral": Case(algorithm(credit="spiral", baseline_decay=0.95, aggregation="constant", kl=0.2), "kuhn"),
    "spyrl": Case(
        SPYRL
        | algorithm(probes=2, if_unfit="warn", phase_steps=1, detect_until=0.3, detect_again=0.9)
        | {"steps": 4},
        SPY,
        UNTRAINED,
    ),
    "spyrl-together": Case(SPYRL | algorithm(probes=0, phase_steps=0), SPY, UNTRAINED),
    "propose": Case(
        algorithm(plan="propose", credit="batch", tasks_per_step=6, group_size=1)
        | harness(allowed_actions=False, examples=False, max_turn_tokens=36),
        {"name": "programs", "tries": 3},
        PROPOSER,
    ),
}

OWN_PIECES = {
    "own-pieces": Case(
        algorithm(plan=own("second_chances"), credit=own("LastMean"), loss=own("anchored"), epochs=2)
        | algorithm(auxiliary=own("hindsight"), auxiliary_every=1)
    ),
    "own-critic": Case(algorithm(credit=own("less_values")) | WARM_UP),
}

UNBROKEN = PRESETS | UPDATES | REWARDS | PLANS | PLACEBOS | ENVIRONMENTS | HARNESSES | TEAMS | OWN_PIECES
STATEFUL = (
    "reinforce ppo spa eto canopy stages seal echoverse own-weights spiral spyrl propose own-pieces".split()
)
CASES = UNBROKEN | {f"{name}-resumed": replace(UNBROKEN[name], stop_after=2) for name in STATEFUL}

# tests/test_seeded_results.py runs on any processor, and a warm start differs between them. So these start
# from a stored model. An untrained one makes no valid call unless it chooses among the allowed actions.
NOT_PORTABLE = {"directory", "imagine", "imagine-frozen", "roc-malformed", "staleness"}
UNTRAINED_LR = {"learner.lr": 3e-3}  # enough for the losses to clip
PORTABLE = {
    name: replace(case, model=UNTRAINED, overrides=UNTRAINED_LR | case.overrides)
    if case.model == "tiny"
    else case
    for name, case in UNBROKEN.items()
    if name not in NOT_PORTABLE
}
