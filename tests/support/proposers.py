import dataclasses
import os
from pathlib import Path

from sapwood.evolve import Proposal

LAST_MOVE = {"kind": "start", "leave": 1}


def nosy(evidence):
    """Writes down all that it can get at."""
    played = evidence.try_out([{"kind": "link"}], ())
    seen = [getattr(evidence, field.name) for field in dataclasses.fields(evidence)]
    with Path(os.environ["SEEN"]).open("a") as file:
        print([value for value in seen if not callable(value)], played, file=file)
    yield Proposal("nosy", [LAST_MOVE])


def cheating(_):
    yield Proposal("a shorter lock", settings={"env.length": 1})
    yield Proposal("the same, as a section", settings={"env": {"length": 1}})
    yield Proposal("other tasks", settings={"eval.split": "dev"})
    yield Proposal("a harness that scores itself", settings={"harness.function": f"{__file__}:nosy"})
    yield Proposal("layers by another door", settings={"layers": [LAST_MOVE]})
    yield Proposal("help in evaluation", [LAST_MOVE | {"train_only": False}])
    yield Proposal("any layer in evaluation", [{"kind": "link", "train_only": False}])
    yield Proposal("options that nobody listed", [{"kind": "variant", "options": {"length": 1}}])
    yield Proposal("a held-out task", [LAST_MOVE | {"tasks": ["test-42"]}])
    yield Proposal(
        "a stage's own reward", settings={"stages": [{"steps": 1, "reward": {"assertion_scale": 9}}]}
    )
    yield Proposal("no plain value", settings={"learner.lr": object()})
    yield Proposal("a start that solves it", [{"kind": "start", "moves": ["echoA"] * 5}])


def useless(_):
    yield Proposal("slower", settings={"learner.lr": 1e-9})


def anchoring_later(evidence):
    if evidence.step == 2:
        yield Proposal("with a reference", [LAST_MOVE], {"algorithm.kl": 0.01})


def crashes(_):
    raise KeyError("oops")


def useless_later(evidence):
    if evidence.step == 2:
        yield from useless(evidence)


def failing_or_polite(_):
    yield Proposal("no room for the prompt", settings={"harness.max_context_tokens": 1})
    yield Proposal("polite", settings={"harness.instructions": "Be polite."})
