"""The studies. docs/results.md has their questions and their results."""

from benchmarks.study import browser, distillation, lean, teams, vision
from benchmarks.study.design import (
    DIARIES,
    LATENCY,
    LENDING,
    PLACEBO,
    TASKS,
    TINY,
    TRAINING,
    Settings,
    Study,
    algorithm,
    rates,
)
from benchmarks.study.diaries import KEEP
from benchmarks.study.measures import (
    dropped,
    foresight,
    guesses,
    invalid_actions,
    lately,
    mixed,
    seconds,
    staleness,
    standing_still,
    tokens_used,
    wasted_actions,
)
from benchmarks.study.rivals import best_of_random_edits, gepa
from benchmarks.study.starts import tiny_from, tiny_trained
from sapwood.harness.parts.auxiliary_calls import INSTRUCTIONS


def room(level: str, share: float, **when: int) -> Settings:
    return {"kind": "variant", "options": {"level": level}, "share": share, **when}


_TIDYING = {**TINY, "env.name": f"{TASKS}:Tidying", "eval.tasks": 200}
_WITH_OTHER_SKILLS = {
    "env.mix": {"rooms": {}, "quiz": {"name": f"{TASKS}:Quiz"}, "other": {"name": f"{TASKS}:Pastime"}}
}
_PRESETS = """
    reinforce rloo grpo dr_grpo dapo gspo cispo ppo sft expert_iteration dpo eto gigpo tree_grpo spa
    signbalance grpo_roc canopy sao
""".split()
_FROM_REWARDS = [name for name in _PRESETS if name not in ("sft", "eto")]
_T1 = algorithm(name="ppo", tasks_per_step=32, group_size=1, whiten=False) | {"critic.clip": 0.2}
_PER_ASSERTION = {"reward.assertion_scale": 4}
_FILTERED = {"pool.solvable": True, "pool.strong_verifier": True}
_PREDICT = {"plan": "predict", "prediction_tokens": 12, "max_distance": 0.05}
_TAPO = algorithm(auxiliary="transitions")
_STALE = algorithm(staleness=32)
_LONG_QUEUE = {**TINY, "steps": 40, "rollout.concurrency": 1024, "eval.tasks": 200}
_CORRECTIONS = {
    "stale grpo": _STALE | algorithm(importance="none"),
    "stale grpo, importance weights": _STALE,
    "stale grpo, gate": _STALE | algorithm(loss="gated", clip=0.3, clip_high=5.0),
}
_SMALL = "GoToObjS4-v0"
_MIDDLE = "GoToObjS6-v1"
_LARGE = "GoToObj-v0"
_WALKING = {**TINY, "harness.examples": False, "harness.max_turns": 10, "learner.lr": 5e-4}
_NO_HINTS = {"layers": []} | algorithm(guidelines=0)
_NO_WEIGHTS = algorithm(label_weights=False)
_HSI = {"evolve.proposer": "hsi"}
_HALF = {"evolve.rollouts": 180}
_PROPOSER = {"name": "HuggingFaceTB/SmolLM2-1.7B-Instruct", "dtype": "bfloat16"}
_ONE_HOP = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "env": {"name": "directory", "hops": 1},
    "harness": {"allowed_actions": False, "max_turns": 4, "max_turn_tokens": 8},
}
_KEEPING = {name.lower(): {"name": f"{DIARIES}:{name}"} for name in ("Copying", "Filing", "Reminded")}
_COPYING = {"env.mix": _KEEPING | {"recall": {"lines": 3, "facts": 1}}, "steps": 800, "learner.lr": 3e-3}
_COPYING |= algorithm(name="sft", tasks_per_step=48, group_size=1)
_DIARY = {"env.lines": 48, "env.facts": 3, "env.people": 2, "eval.tasks": 200}
_DIARY |= {"harness.max_context_tokens": 64, "harness.chunk_tokens": 16}
_SHORT_DIARIES = {"layers": [{"kind": "variant", "options": {"lines": 6, "facts": 2}}]}
_HALF_PRECISION = {"model.dtype": "bfloat16"}  # faster only on a CPU that has its instructions
_NO_EXAMPLES = {"harness.examples": False}
_LOOKED_UP = "Where does the boss of Tom live?\n> search Tom\nTom lives in Rome. The boss of Tom is Ben.\n"
_RATING = [  # without examples, the model never replies with a digit
    INSTRUCTIONS["rating"],
    f"{_LOOKED_UP}> search Ben\nBen lives in Cairo. The boss of Ben is Rose.\n> answer Cairo",
    "9",
    f"{_LOOKED_UP}> answer Rome",
    "0",
]
_SEARCHES = [
    ("best of N", "best_of", "verifier"),
    ("reflexion", "reflexion", "verifier"),
    ("lats", "lats", "verifier"),
    ("best of N", "best_of", "model"),
]

_LIBRARY = {**TINY, "env.name": f"{LENDING}:Sound", "harness.max_turns": 3, "harness.max_turn_tokens": 6}

_WARM_STEPS = 24
_IMITATING = {"name": "sft", "tasks_per_step": 8, "group_size": 1}
_WARM_START = {"steps": _WARM_STEPS, "algorithm": _IMITATING, "learner": {"lr": 5e-5}}

_STUDIES = [
    Study(
        "algorithms",
        "quickstart",
        TINY,
        {name: algorithm(name=name) for name in _PRESETS}
        | {f"{name}, shuffled": algorithm(name=name, shuffle_rewards=True) for name in _FROM_REWARDS},
        baseline=None,
    ),
    Study(
        "real-model",
        "quickstart",
        {"steps": 10},
        {name: algorithm(name=name) for name in ("ppo", "gigpo", "tree_grpo")},
        baseline=None,
        seeds=range(3),
        curves=TRAINING,
    ),
    Study(
        "dark-room",
        "dark-room",
        {},
        {
            "no shaping": {"env.channels.forecast": 0},
            "shaping, with std": {},
            "shaping, mean only": algorithm(divide_by_std=False),
            "separate channels": algorithm(separate_channels=True),
        },
        baseline="no shaping",
        measures={"Right forecasts": foresight, "Turns standing still": standing_still},
        seeds=range(10, 18),  # lower ones served as pilots
        curves=TRAINING | {"Episodes that reach the turn limit": "ended/turn_cap"},
    ),
    Study(
        "signbalance",
        "quickstart",
        {**TINY, "env.name": f"{TASKS}:Guessable", "eval.tasks": 200}
        | algorithm(tasks_per_step=2, group_size=16),
        {"grpo": algorithm(divide_by_std=True), "signbalance": algorithm(name="signbalance", epochs=1)},
        baseline="grpo",
        grid=rates(3e-4, 6e-4),
        measures={"Guesses": guesses},
        curves=TRAINING,
    ),
    Study(
        "canopy",
        "quickstart",
        {**_TIDYING, "steps": 20, "pool.tasks": 64, "algorithm.name": "canopy"},
        {
            "groups of 8": algorithm(plan="groups", tasks_per_step=8, group_size=8),
            "groups of 32": algorithm(plan="groups", tasks_per_step=2, group_size=32),
            "adaptive": algorithm(tasks_per_step=8, group_size=8),
        },
        baseline="groups of 8",
        grid=rates(2.5e-4, 5e-4, 1e-3),
        start=tiny_from("quickstart", _TIDYING, (0.14, 0.17)),
        curves=TRAINING | {"Groups that tie": "groups/flat"},
    ),
    Study(
        "tree-grpo",
        "quickstart",
        {**TINY, "eval.tasks": 200},
        {
            "chains": algorithm(divide_by_std=True),
            "trees": algorithm(name="tree_grpo", group_size=11),
            "chains, a quarter": algorithm(divide_by_std=True, tasks_per_step=2, group_size=4),
            "trees, a quarter": algorithm(name="tree_grpo", tasks_per_step=2, group_size=5),
        },
        baseline="chains",
        grid=rates(2e-4, 4e-4),
        curves=TRAINING,
    ),
    Study(
        "step-credit",
        "rooms",
        {"eval.tasks": 200},
        {name: algorithm(name=name, epochs=1) for name in ("grpo", "gigpo", "spa", "ppo")}
        | {"turn weights": algorithm(name="grpo") | {"reward.turn_weights": f"{TASKS}:decisive_turns"}},
        baseline="grpo",
        grid=rates(1e-4, 2e-4, 4e-4),
        curves=TRAINING | {"Critic's explained variance": "critic/explained_variance"},
    ),
    Study(
        "world-model",
        "rooms",
        {"algorithm.name": "grpo", "steps": 30, "eval.ood": f"{TASKS}:Tidying"},
        {
            "none": {},
            "rwml": {"stages": [{"steps": 1 / 3, "algorithm": _PREDICT}]},
            "tapo": _TAPO,
            "tapo, shuffled labels": _TAPO | algorithm(shuffle_labels=True),
        },
        baseline="none",
        grid=rates(2e-4, 4e-4),
        start=tiny_from("rooms", _WITH_OTHER_SKILLS, (0.75, 0.78)),
        measures={"Invalid actions": invalid_actions, "Invalid or wasteful": wasted_actions},
        curves={"Training success, or right predictions": "channel/success"},
    ),
    Study(
        "t1",
        "quickstart",
        {**_TIDYING, **_T1, "env.faulty": 0.5, "steps": 20},
        {
            "per assertion, filtered pool": _PER_ASSERTION | _FILTERED,
            "binary reward": _FILTERED,
            "raw pool": _PER_ASSERTION,
            "8 tasks, twice the episodes": _PER_ASSERTION | _FILTERED | {"pool.tasks": 8, "steps": 40},
        },
        baseline="per assertion, filtered pool",
        grid=rates(3e-4, 1e-3, 3e-3),
        start=tiny_from("quickstart", _TIDYING, (0.04, 0.07)),
        curves=TRAINING | {"Critic's explained variance": "critic/explained_variance"},
    ),
    Study(
        "async",
        "quickstart",
        {**TINY, "env.name": f"{LATENCY}:SlowDirectory", "eval.tasks": 200},
        {
            "synchronous": {},
            "synchronous, 96 at once": {"steps": 8, "algorithm.tasks_per_step": 12},
            "staleness 4": algorithm(staleness=4),
            "staleness 4, waiting": algorithm(staleness=4, overdue="wait"),
            "staleness 4, 32 steps": algorithm(staleness=4) | {"steps": 32},
        },
        baseline="synchronous",
        grid=rates(3e-4, 6e-4),
        start=tiny_from("quickstart", TINY, (0.25, 0.35)),
        totals={"Seconds": seconds, "Dropped": dropped, "Mean age": staleness},
    ),
    Study(
        "sao",
        "quickstart",
        _LONG_QUEUE,
        _CORRECTIONS | {"sao": _STALE | algorithm(name="sao"), "fresh grpo": {}},
        baseline="stale grpo",
        grid=rates(1.5e-4, 3e-4, 6e-4),
        curves=TRAINING,
        totals={"Mean age": staleness},
    ),
    Study(
        "stale-rates",
        "quickstart",
        _LONG_QUEUE,
        {
            f"{arm}, at {lr:g}": own | {"learner.lr": lr}
            for lr in (3e-4, 6e-4)
            for arm, own in _CORRECTIONS.items()
        },
        baseline="stale grpo, at 0.0003",
    ),
    Study(
        "envrigger",
        "envrigger",
        {"eval.tasks": 100, "evolve.rollouts": 3400},
        {
            "no layers": {"steps": 128},
            "targeted": {"evolve.proposer": "envrigger"},
            "random": {"evolve.proposer": f"{PLACEBO}:at_random"},
            "example, not weaned": {"layers": [{"kind": "example", "share": 0.75}]},
        },
        baseline="no layers",
        seeds=range(3),
        curves=TRAINING,
        totals={"Mixed groups": mixed},
    ),
    Study(
        "seal",
        "seal",
        {"steps": 3},
        {
            "grpo": _NO_HINTS | _NO_WEIGHTS,
            "hints": _NO_WEIGHTS,
            "weights": _NO_HINTS,
            "both": {},
            "both, shuffled labels": algorithm(shuffle_labels=True),
        },
        baseline="grpo",
        seeds=range(4),
        measures={"Invalid actions": invalid_actions},
        curves=TRAINING,
    ),
    Study(
        "envgen",
        "babyai",
        {**_WALKING, "env.level": _LARGE},
        {
            "large rooms only": {},
            "uniform": {"layers": [room(_SMALL, 0.33), room(_MIDDLE, 0.33)]},
            "easy to hard": {"layers": [room(_SMALL, 1, until=16), room(_MIDDLE, 1, since=17, until=32)]},
            "envgen": {"evolve.proposer": "envgen", "evolve.variants.level": [_SMALL, _MIDDLE]}
            | {"evolve.every": 24, "evolve.rounds": 1, "evolve.pairs": 3},
            "envgen's first mix, without the gate": {"layers": [room(_SMALL, 0.46), room(_MIDDLE, 0.29)]},
        },
        baseline="large rooms only",
        start=tiny_from("babyai", {**_WALKING, "env.level": _SMALL}, (0.6, 0.7)),
        curves=TRAINING,
    ),
    Study(
        "envace",
        "envace",
        {"steps": 16},
        {
            "real": algorithm(plan="groups", credit="grpo"),
            "frozen simulator": algorithm(simulator="frozen"),
            "jointly trained": {},
        },
        baseline="real",
        seeds=range(3),
        curves={"Training success, real or imagined": "channel/success", "Agreement": "imagined/agreement"},
        totals={"Agreement": lately("imagined/agreement"), "Overrating": lately("imagined/overrating")},
    ),
    Study(
        "hsi-babyai",
        "hsi",
        {"eval.tasks": 100, **_HALF_PRECISION},
        {"hsi": _HSI},
        baseline=None,
        seeds=range(3),
        frozen=True,
    ),
    Study(
        "hsi",
        "hsi",
        {**_ONE_HOP, **_HALF_PRECISION, "evolve.model": _PROPOSER, "evolve.reply_tokens": 400}
        | {"evolve.rollouts": 360, "evolve.ranking_tasks": 30, "evolve.pairs": 20, "eval.tasks": 100},
        {
            "best of N random edits": {},
            "gepa": {},
            "hsi, meta off": _HSI | {"evolve.meta": False},
            "hsi": _HSI,
            "hsi, half the calls": _HSI | _HALF,
            "hsi, half the calls, gepa's parts": _HSI | _HALF | {"evolve.parts": ["instructions", "notes"]},
        },
        baseline=None,
        seeds=range(3),
        frozen=True,
        rivals={"best of N random edits": best_of_random_edits, "gepa": gepa},
    ),
    Study(
        "memory",
        "memagent",
        {**TINY, **_DIARY, **_SHORT_DIARIES, **_NO_EXAMPLES, "harness.prompts": {"memory": KEEP}}
        | {"steps": 100, "learner.lr": 1e-3, **algorithm(tasks_per_step=16, group_size=4)},
        {
            "window": {"harness.memory": "window", "harness.chunk_tokens": 28},  # as much as fits
            "rewrite": {},
            "rewrite, only the answer trained": {"reward.only_for": ["action"]},
            "bank": {"harness.memory": "bank", "harness.bank_size": 3, "harness.bank_shown": 2},
        },
        baseline="window",
        start=tiny_trained("quickstart", _COPYING | _NO_EXAMPLES),
        curves=TRAINING,
    ),
    Study(
        "search",
        "quickstart",
        {"eval.tasks": 50, "harness.attempts": 16, "harness.search_tokens": 4000, "harness.branches": 3}
        | {"harness.prompts": {"rating": _RATING}, **_HALF_PRECISION},
        {
            f"{name}, judged by the {judge}": {"harness.search": search, "harness.feedback": judge}
            for name, search, judge in _SEARCHES
        },
        baseline="best of N, judged by the verifier",
        seeds=range(3),
        frozen=True,
        measures={"Tokens a task": tokens_used},
    ),
    Study(
        "worlds",
        "payments",
        {**_HALF_PRECISION, "harness.max_turns": 7, "harness.max_turn_tokens": 14, "learner.lr": 1e-5}
        | {"steps": 39, "eval.every": _WARM_STEPS, "doctor.live": False},
        {"warm start, then GRPO": {"stages": [_WARM_START]} | algorithm(tasks_per_step=6, group_size=6)},
        baseline=None,
        seeds=range(3),
        curves=TRAINING,
        totals={"After the warm start": lambda steps: steps[_WARM_STEPS - 1]["eval/success"]},
    ),
    Study(
        "echoverse",
        "booking",
        {**_LIBRARY, "steps": 60, "learner.lr": 6e-4, "doctor.live": False}
        | algorithm(tasks_per_step=8, group_size=4),
        {
            "sound": {},
            "shallow": {"env.name": f"{LENDING}:Shallow"},
            "broken": {"env.name": f"{LENDING}:Broken"},
            "both": {"env.name": f"{LENDING}:Both"},
            "both, set aside": {"env.name": f"{LENDING}:Both"} | algorithm(plan="echoverse"),
            "both, repaired": {"env.name": f"{LENDING}:Both", "evolve.proposer": "echoverse"}
            | algorithm(plan="echoverse"),
        },
        baseline="both",
        start=tiny_from("booking", _LIBRARY, (0.72, 0.82)),
        curves=TRAINING,
    ),
]
_OTHERS = (*teams.STUDIES, *vision.STUDIES, *browser.STUDIES, *lean.STUDIES, *distillation.STUDIES)
STUDIES = {study.name: study for study in (*_STUDIES, *_OTHERS)}
