"""The study of a vision-language model."""

from benchmarks.study.design import Study

IMITATED = 200  # the recipe's steps before its reward is used

STUDIES = [
    Study(
        "vision",
        "vision",
        {"eval.every": IMITATED},
        {"imitation, then grpo": {}},
        baseline=None,
        seeds=range(3),
        totals={"After imitation alone": lambda steps: steps[IMITATED - 1]["eval/success"]},
        curves={"Loss": "loss"},
    )
]
