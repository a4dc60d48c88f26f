"""A candidate in a line of words."""

import json

from sapwood.core.text import shorten
from sapwood.runs.archive import Candidate
from sapwood.stats.gate import Decision, Measure

MAX_SHOWN = 200  # characters of a value
MAX_REASON = 500  # characters


def describe_candidate(candidate: Candidate) -> str:
    own = {key: value[-1] if key == "env.patches" else value for key, value in candidate.changes.items()}
    changes = " ".join(f"{key}={_shown(value)}" for key, value in own.items())
    verdict = candidate.verdict.replace("_", " ")
    if candidate.adopted:
        verdict = "adopted provisionally" if verdict == "provisional" else "adopted"
    line = f"Candidate {candidate.id}, {verdict}: {changes or _shown(candidate.reason)}."
    if decision := candidate.decision:
        return " ".join(filter(None, [line, describe_decision(decision, "pairs"), candidate.problem]))
    if candidate.score is not None and candidate.parent_score is not None:
        gain = describe_gain(candidate.score - candidate.parent_score, candidate.measure)
        return f"{line} {gain} on the ranking tasks."
    return " ".join([line, *(candidate.problem or candidate.reason).split()])


def describe_decision(decision: Decision, pairs: str) -> str:
    """`pairs` is the word for them."""
    low, high = (_signed(end, decision.measure) for end in decision.interval)
    text = f"{describe_gain(decision.gain, decision.measure)} ({low} to {high}), in {decision.pairs} {pairs}."
    if decision.verdict != "provisional":
        return text
    return (
        f"{text} So few cannot rule out that {decision.collapse_rate:.0%} of them collapse, "
        f"which would cancel the gain. About {decision.pairs_needed} could."
    )


def describe_score(score: float, measure: Measure) -> str:
    return f"a success of {score:.0%}" if measure == "success" else f"a total reward of {score:.3g}"


def describe_gain(gain: float, measure: Measure) -> str:
    return f"{_signed(gain, measure)} {'points of success' if measure == 'success' else 'in total reward'}"


def _signed(gain: float, measure: Measure) -> str:
    return f"{100 * gain:+.0f}" if measure == "success" else f"{gain:+.3g}"


def _shown(value: object) -> str:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return shorten(text, MAX_SHOWN)


def as_reason(text: object) -> str:
    return str(text)[:MAX_REASON].encode(errors="replace").decode()
