"""The meta level of HSI, which edits the search's strategy. That is data, and it can reach nothing else."""

import itertools
import json
from collections.abc import Sequence

from pydantic import ValidationError

from sapwood.config.evolve import Strategy
from sapwood.core.message import Message
from sapwood.evolve.candidates.proposals import AskModel
from sapwood.runs.archive import Round
from sapwood.verifiers.blocks import NoJsonObject, json_object

PATIENCE = 2  # rounds without a new best, before the rule widens the search
WIDE_COMMITS = 5
WIDE_MARGIN = -0.1
SHOWN_ROUNDS = 6

_SYSTEM_PROMPT = """\
A search improves an agent's prompt in rounds. In each, it picks a parent, edits it, and keeps some children.
You set its strategy. Reply with one JSON object that has these keys:
"parents": "bound" picks the best so far, "pareto" one that is best on some tasks, "newest" the last kept.
"caution": from 0 to 3, how much an uncertain score is lowered.
"commits": from 1 to 5, how many children a round keeps.
"margin": from -1 to 0.25, the least gain that a child needs. Below 0, worse ones are kept too."""

Revision = tuple[Strategy, str | None]  # the next strategy, and a sentence about it if it has changed


def by_rule(strategy: Strategy, initial: Strategy, best_scores: Sequence[float]) -> Revision:
    """Widen a stalled search, and narrow it once it climbs again.

    `best_scores` has the best score before the first round, and after each.
    """
    has_stalled = len(best_scores) > PATIENCE and best_scores[-1] <= best_scores[-1 - PATIENCE]
    if has_stalled:
        margin = min(initial.margin, WIDE_MARGIN)
        wide = Strategy(parents="pareto", caution=initial.caution, commits=WIDE_COMMITS, margin=margin)
        # It has widened already, so there is nothing new to report.
        if wide == strategy:
            return wide, None
        return wide, f"No new best in {PATIENCE} rounds, so the search widens."
    if strategy != initial and best_scores[-1] > best_scores[-2]:
        return initial, "There is a new best, so the search narrows again."
    return strategy, None


def by_model(
    strategy: Strategy, rounds: Sequence[Round], best_scores: Sequence[float], ask: AskModel
) -> Revision | None:
    """Have the proposer's model set the strategy. Return None if it writes no valid one."""
    history = []
    for past, (before, after) in zip(rounds, itertools.pairwise(best_scores), strict=False):
        if past.strategy:
            kept = sum(candidate.verdict == "kept" for candidate in past.candidates)
            history.append(
                f"{past.strategy.model_dump_json()} kept {kept} of {len(past.candidates)} children. "
                f"The best score went from {before:.2f} to {after:.2f}."
            )
    request = "\n".join(["The last rounds:", *history[-SHOWN_ROUNDS:], "Reply with the next strategy."])
    (reply,) = ask([[Message.of("system", _SYSTEM_PROMPT), Message.of("user", request)]])

    try:
        keys = json_object(reply)
        revised = Strategy.model_validate(strategy.model_dump() | keys)
    except (NoJsonObject, ValidationError):
        return None
    if not keys:
        return None
    changes = {key: value for key, value in revised if value != getattr(strategy, key)}
    note = f"The model set {json.dumps(changes)}." if changes else None
    return revised, note
