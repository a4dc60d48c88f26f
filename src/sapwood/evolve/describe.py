"""Candidates, decisions and scores as sentences, for the log and the terminal."""

import json
import logging
from collections.abc import Iterable

from sapwood.core.text import shorten
from sapwood.runs.archive import Candidate
from sapwood.stats.gate import Decision, Measure

log = logging.getLogger(__name__)

MAX_VALUE_CHARACTERS = 200
MAX_REASON_CHARACTERS = 500


def describe_candidate(candidate: Candidate) -> str:
    """Say in one line what a candidate changes, and what became of it."""
    changes = _describe_changes(candidate) or _as_json(candidate.reason)
    headline = f"Candidate {candidate.id}, {_describe_verdict(candidate)}: {changes}."
    if candidate.decision:
        sentences = [headline, describe_decision(candidate.decision, "pairs"), candidate.problem]
        return " ".join(filter(None, sentences))
    if candidate.score is not None and candidate.parent_score is not None:
        gain = describe_gain(candidate.score - candidate.parent_score, candidate.measure)
        return f"{headline} {gain} on the ranking tasks."
    explanation = candidate.problem or candidate.reason
    return " ".join([headline, *explanation.split()])


def log_candidates(candidates: Iterable[Candidate]) -> None:
    for candidate in candidates:
        log.info("%s", describe_candidate(candidate))


def describe_decision(decision: Decision, pairs_noun: str) -> str:
    """Give a decision's gain and interval. `pairs_noun` is the word for its pairs, such as "seeds"."""
    gain = describe_gain(decision.gain, decision.measure)
    low, high = (_signed(end, decision.measure) for end in decision.interval)
    text = f"{gain} ({low} to {high}), in {decision.pairs} {pairs_noun}."
    if decision.verdict != "provisional":
        return text
    return (
        f"{text} So few cannot rule out that {decision.collapse_rate:.0%} of them collapse, "
        f"which would cancel the gain. About {decision.pairs_needed} could."
    )


def describe_score(score: float, measure: Measure) -> str:
    return f"a success of {score:.0%}" if measure == "success" else f"a total reward of {score:.3g}"


def describe_gain(gain: float, measure: Measure) -> str:
    unit = "points of success" if measure == "success" else "in total reward"
    return f"{_signed(gain, measure)} {unit}"


def for_archive(text: object) -> str:
    """Cut a proposer's text or an error to a size worth storing, and replace what UTF-8 cannot hold."""
    return str(text)[:MAX_REASON_CHARACTERS].encode(errors="replace").decode()


def _describe_verdict(candidate: Candidate) -> str:
    if not candidate.adopted:
        return candidate.verdict.replace("_", " ")
    return "adopted provisionally" if candidate.verdict == "provisional" else "adopted"


def _describe_changes(candidate: Candidate) -> str:
    changes = dict(candidate.changes)
    if "env.patches" in changes:  # the list starts with its parent's patches, and only the last is new
        changes["env.patches"] = changes["env.patches"][-1]
    return " ".join(f"{key}={_as_json(value)}" for key, value in changes.items())


def _signed(gain: float, measure: Measure) -> str:
    return f"{100 * gain:+.0f}" if measure == "success" else f"{gain:+.3g}"


def _as_json(value: object) -> str:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return shorten(text, MAX_VALUE_CHARACTERS)
