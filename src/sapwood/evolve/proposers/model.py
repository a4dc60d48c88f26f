"""A language model proposes a layer. What it writes is only ever read as data."""

import json
from collections.abc import Iterator

from sapwood.chat.calls import usage
from sapwood.config.layers import KINDS, Advice
from sapwood.core.episode import Episode
from sapwood.core.message import Message
from sapwood.evolve.candidates.proposals import Evidence, Proposal, UnreadableReply
from sapwood.evolve.experiments.outcomes import mean_outcome
from sapwood.evolve.proposers.envgen import measured
from sapwood.verifiers.blocks import NoJsonObject, json_object

SHOWN_EPISODES, SHOWN_TURNS, SHOWN_CHARACTERS, SHOWN_TRIES = 2, 6, 200, 6

_BRIEF = """\
An agent is trained by reinforcement learning. It learns most when it solves about half of its tries.
Propose one change to its training environment. Reply with a JSON object with the keys "reason" and "layer".
The layer is one of these:
{"kind": "example"} shows a solved task first.
{"kind": "start", "leave": 2} begins that many moves before the end of a solution.
{"kind": "hints"} explains the tools, and how to mend a wrong call.
{"kind": "note", "text": "..."} shows your advice before each task.
{"kind": "observation", "status": "invalid", "append": "..."} adds your words after an invalid action.
{"kind": "block", "contains": "...", "before_turn": 2} refuses such actions before that turn.
{"kind": "errors", "rate": 0.2} lets that share of actions fail.
{"kind": "link"} asks for two tasks in a row."""
_EXAMPLE = (
    "Instructions: Put things away.\nThe agent solves 100% of its tries.",
    '{"reason": "It solves everything, so it has nothing left to learn.", "layer": {"kind": "link"}}',
)


def model(evidence: Evidence) -> Iterator[Proposal | UnreadableReply]:
    brief, case = _BRIEF, case_of(evidence)
    if skills := measured(evidence):
        variant = json.dumps({"kind": "variant", "options": skills[0].options})
        brief += f"\n{variant} trains on tasks that are made with these options."
        case += f"\nIts success by options: {', '.join(map(str, skills))}."
    messages = [
        Message.of("system", brief),
        Message.of("user", _EXAMPLE[0]),
        Message.of("assistant", _EXAMPLE[1]),
        Message.of("user", f"{case}\n\nReply with the JSON object."),
    ]
    settings = evidence.recipe.evolve
    replies = evidence.ask([messages] * settings.proposals)
    return (read(reply, settings.share, evidence.may_replay) for reply in replies)


def read(reply: str, share: float, wean: bool = True) -> Proposal | UnreadableReply:
    """Its first JSON object. Whether the layer is a valid one is for the loop to say."""
    try:
        written = json_object(reply)
    except NoJsonObject:
        return UnreadableReply(reply, "The reply holds no JSON object.")
    if not (
        isinstance(layer := written.get("layer"), dict) and isinstance(reason := written.get("reason"), str)
    ):
        return UnreadableReply(reply, "The reply lacks a reason or a layer.")
    is_advice = issubclass(KINDS.get(str(layer.get("kind")), object), Advice)
    return Proposal(reason, [layer | {"share": share, **({"wean": wean} if is_advice else {})}])


def case_of(evidence: Evidence) -> str:
    failed = list({e.task.id: e for e in evidence.episodes if e.score and not e.solved}.values())
    tried = [one for one in evidence.tried if "layers" in one.changes][-SHOWN_TRIES:]
    instructions = evidence.recipe.harness.instructions or evidence.instructions
    mean = mean_outcome(evidence.episodes)
    lines = [
        f"Instructions: {instructions[: 5 * SHOWN_CHARACTERS]}",
        f"Tools: {', '.join(map(usage, evidence.tools))}" * bool(evidence.tools),
        f"A solution takes {evidence.moves} moves." * bool(evidence.moves),
        f"The agent solves {mean:.0%} of its tries."
        if evidence.measure == "success"
        else f"The agent's mean reward is {mean:.3g}.",
        *(finding.evidence for finding in evidence.findings),
        *(f"A failed try:\n{transcript(episode)}" for episode in failed[:SHOWN_EPISODES]),
        *(f"This did not help: {json.dumps(one.changes['layers'][-1:])[1:-1]}" for one in tried),
    ]
    return "\n".join(filter(None, lines))


def transcript(episode: Episode) -> str:
    return "\n".join(
        f"  Environment: {turn.seen[:SHOWN_CHARACTERS]!r}\n  Agent: {turn.reply[:SHOWN_CHARACTERS]!r}"
        for turn in episode.actions[:SHOWN_TURNS]
    )
