"""The study of on-policy distillation."""

from benchmarks.study.design import TINY, TRAINING, Study, algorithm, rates
from benchmarks.study.measures import episodes_until, reaches
from benchmarks.study.starts import tiny_from

TARGET = 0.7
_OPD = algorithm(name="opd")

STUDIES = [
    Study(
        "distillation",
        "quickstart",
        {**TINY, "steps": 32, "eval.every": 2, "doctor.live": False},
        {
            "grpo": {},
            "opd": _OPD,
            "opd, untrained teacher": _OPD,
            "opd, the start as teacher": _OPD | algorithm(teacher="tiny"),
        },
        baseline="grpo",
        grid=rates(1.5e-4, 3e-4, 6e-4),
        teachers={
            "opd": tiny_from("quickstart", TINY, (0.95, 1)),
            "opd, untrained teacher": tiny_from("quickstart", TINY, (0, 1)),  # its weights are random
        },
        curves=TRAINING | {"Reverse KL to the teacher": "distillation/reverse_kl"},
        totals={f"Reaches {TARGET}": reaches(TARGET), f"Episodes to {TARGET}": episodes_until(TARGET)},
    )
]
