"""HSI's third level. It edits the strategy, as data, and can reach nothing else."""

import json
from collections.abc import Callable, Sequence

from pydantic import ValidationError

from sapwood.config.evolve import Strategy
from sapwood.core.message import Message
from sapwood.runs.archive import Round
from sapwood.verifiers.blocks import NoJsonObject, json_object

PATIENCE = 2  # rounds without a new best, before the rule changes course
SHOWN_ROUNDS = 6

_BRIEF = """\
A search improves an agent's prompt in rounds. In each, it picks a parent, edits it, and keeps some children.
You set its strategy. Reply with one JSON object that has these keys:
"parents": "bound" picks the best so far, "pareto" one that is best on some tasks, "newest" the last kept.
"caution": from 0 to 3, how much an uncertain score is lowered.
"commits": from 1 to 5, how many children a round keeps.
"margin": from -1 to 0.25, the least gain that a child needs. Below 0, worse ones are kept too."""


def by_rule(strategy: Strategy, start: Strategy, bests: Sequence[float]) -> tuple[Strategy, str | None]:
    """Widen a stalled search, and narrow it once it climbs. `bests` begins with the start's."""
    if len(bests) > PATIENCE and bests[-1] <= bests[-1 - PATIENCE]:
        wider = Strategy(parents="pareto", caution=start.caution, commits=5, margin=min(start.margin, -0.1))
        return (
            wider,
            f"No new best in {PATIENCE} rounds, so the search widens." if wider != strategy else None,
        )
    if strategy != start and bests[-1] > bests[-2]:
        return start, "There is a new best, so the search narrows again."
    return strategy, None


def by_model(
    strategy: Strategy,
    rounds: Sequence[Round],
    bests: Sequence[float],
    ask: Callable[[Sequence[Sequence[Message]]], list[str]],
) -> tuple[Strategy, str | None] | None:
    """None if it writes no valid strategy."""
    history = [
        f"{one.strategy.model_dump_json()} kept {sum(c.verdict == 'kept' for c in one.candidates)} of "
        f"{len(one.candidates)} children. The best score went from {before:.2f} to {after:.2f}."
        for one, before, after in zip(rounds, bests, bests[1:], strict=False)
        if one.strategy
    ]
    case = "\n".join(["The last rounds:", *history[-SHOWN_ROUNDS:], "Reply with the next strategy."])
    (reply,) = ask([[Message.of("system", _BRIEF), Message.of("user", case)]])
    try:
        written = json_object(reply)
    except NoJsonObject:
        return None
    if not written:
        return None
    try:
        edited = Strategy.model_validate(strategy.model_dump() | written)
    except ValidationError:
        return None
    changes = {key: value for key, value in edited if value != getattr(strategy, key)}
    return edited, f"The model set {json.dumps(changes)}." if changes else None
