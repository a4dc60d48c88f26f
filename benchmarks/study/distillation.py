"""The studies of on-policy distillation: where rewards are sparse, and where they are not."""

from benchmarks.study.design import TASKS, TINY, TRAINING, Study, algorithm, rates
from benchmarks.study.measures import episodes_until, mixed, reaches
from benchmarks.study.starts import tiny_from

_OPD = algorithm(name="opd")
_TRAINED = (0.95, 1)  # the success at which a teacher's imitation stops
_TIDYING = {**TINY, "env.name": f"{TASKS}:Tidying"}
_START = tiny_from("quickstart", _TIDYING, (0.14, 0.17))
_TRACKED = {"eval.every": 4, "doctor.live": False}
_CURVES = TRAINING | {"Reverse KL to the teacher": "distillation/reverse_kl"}


def _totals(target: float) -> dict:
    return {
        f"Reaches {target}": reaches(target),
        f"Episodes to {target}": episodes_until(target),
        "Groups whose rewards differ": mixed,
    }


STUDIES = [
    Study(
        "distillation",
        "quickstart",
        {**_TIDYING, **_TRACKED, "steps": 64},
        {"grpo": {}, "opd": _OPD, "opd, untrained teacher": _OPD, "opd, the start as teacher": _OPD},
        baseline="grpo",
        grid=rates(2.5e-4, 5e-4, 1e-3),
        start=_START,
        teachers={
            "opd": tiny_from("quickstart", _TIDYING, _TRAINED),
            "opd, untrained teacher": tiny_from("quickstart", _TIDYING, (0, 1)),  # its weights are random
            "opd, the start as teacher": _START,
        },
        curves=_CURVES,
        totals=_totals(0.5),
    ),
    Study(
        "distillation-directory",
        "quickstart",
        {**TINY, **_TRACKED},
        {"grpo": {}, "opd": _OPD},
        baseline="grpo",
        grid=rates(1.5e-4, 3e-4, 6e-4),
        teachers={"opd": tiny_from("quickstart", TINY, _TRAINED)},
        curves=_CURVES,
        totals=_totals(0.6),
    ),
]
