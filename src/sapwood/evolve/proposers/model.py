"""A language model proposes a layer. What it writes is only ever read as data."""

import json
from collections.abc import Iterator

from sapwood.chat.calls import usage
from sapwood.config.layers import KINDS, Advice
from sapwood.config.settings import Recipe
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.core.message import Message
from sapwood.evolve.candidates.proposals import Evidence, Proposal, UnreadableReply
from sapwood.evolve.experiments.outcomes import mean_outcome
from sapwood.evolve.proposers.envgen import measure_skills
from sapwood.evolve.proposers.layers import require_training
from sapwood.verifiers.blocks import NoJsonObject, json_object

SHOWN_EPISODES = 2
SHOWN_TURNS = 6
SHOWN_TURN_CHARACTERS = 200
SHOWN_INSTRUCTION_CHARACTERS = 1000
SHOWN_CANDIDATES = 6

_SYSTEM_PROMPT = """\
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
_EXAMPLE_REQUEST = "Instructions: Put things away.\nThe agent solves 100% of its tries."
_EXAMPLE_REPLY = (
    '{"reason": "It solves everything, so it has nothing left to learn.", "layer": {"kind": "link"}}'
)


def check(recipe: Recipe) -> None:
    """Raise `InputError` unless there is a model to ask, and one that trains on its layers."""
    if not recipe.evolve.model:
        raise InputError("evolve.proposer=model needs a language model; set evolve.model.")
    require_training(recipe.evolve)


def model(evidence: Evidence) -> Iterator[Proposal | UnreadableReply]:
    """Ask `evolve.model` for `evolve.proposals` layers, one in each reply."""
    system_prompt = _SYSTEM_PROMPT
    report = describe_evidence(evidence)
    skills = measure_skills(evidence)
    if skills:
        variant = json.dumps({"kind": "variant", "options": skills[0].options})
        system_prompt += f"\n{variant} trains on tasks that are made with these options."
        report += f"\nIts success by options: {', '.join(map(str, skills))}."
    messages = [
        Message.of("system", system_prompt),
        Message.of("user", _EXAMPLE_REQUEST),
        Message.of("assistant", _EXAMPLE_REPLY),
        Message.of("user", f"{report}\n\nReply with the JSON object."),
    ]
    settings = evidence.recipe.evolve
    replies = evidence.ask([messages] * settings.proposals)
    return (parse_proposal(reply, settings.share, wean=evidence.may_replay) for reply in replies)


def parse_proposal(reply: str, share: float, *, wean: bool = True) -> Proposal | UnreadableReply:
    """Read a reply's first JSON object as a proposal. Admission decides whether its layer is valid."""
    try:
        fields = json_object(reply)
    except NoJsonObject:
        return UnreadableReply(reply, "The reply holds no JSON object.")
    layer = fields.get("layer")
    reason = fields.get("reason")
    if not isinstance(layer, dict) or not isinstance(reason, str):
        return UnreadableReply(reply, "The reply lacks a reason or a layer.")

    layer = layer | {"share": share}
    layer_class = KINDS.get(str(layer.get("kind")))
    if layer_class and issubclass(layer_class, Advice):  # only those can be weaned
        layer["wean"] = wean
    return Proposal(reason, [layer])


def describe_evidence(evidence: Evidence) -> str:
    """Write what a model is told about the agent: its task, its score, its failures, and what was tried."""
    instructions = evidence.recipe.harness.instructions or evidence.instructions
    lines = [f"Instructions: {instructions[:SHOWN_INSTRUCTION_CHARACTERS]}"]
    if evidence.tools:
        lines.append(f"Tools: {', '.join(map(usage, evidence.tools))}")
    if evidence.moves:
        lines.append(f"A solution takes {evidence.moves} moves.")

    mean = mean_outcome(evidence.episodes)
    if evidence.measure == "success":
        lines.append(f"The agent solves {mean:.0%} of its tries.")
    else:
        lines.append(f"The agent's mean reward is {mean:.3g}.")
    lines += [finding.evidence for finding in evidence.findings if finding.evidence]

    failure_by_task = {
        episode.task.id: episode for episode in evidence.episodes if episode.score and not episode.solved
    }
    for episode in list(failure_by_task.values())[:SHOWN_EPISODES]:
        lines.append(f"A failed try:\n{transcript(episode)}")

    tried = [candidate.changes["layers"] for candidate in evidence.tried if "layers" in candidate.changes]
    for layers in tried[-SHOWN_CANDIDATES:]:
        newest_layer = json.dumps(layers[-1]) if layers else ""
        lines.append(f"This did not help: {newest_layer}")
    return "\n".join(lines)


def transcript(episode: Episode) -> str:
    """Write out the start of an episode's first turns."""
    lines = []
    for turn in episode.actions[:SHOWN_TURNS]:
        lines.append(f"  Environment: {turn.seen[:SHOWN_TURN_CHARACTERS]!r}")
        lines.append(f"  Agent: {turn.reply[:SHOWN_TURN_CHARACTERS]!r}")
    return "\n".join(lines)
