"""Layers that make tasks easier or harder. Those that change the least come first."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from sapwood.config.evolve import EvolveSettings
from sapwood.core.errors import InputError
from sapwood.evolve.candidates.proposals import Evidence, Layers

MANY_MISTAKES = 0.1  # as a share of the turns
MIN_SHARE = 0.01


@dataclass(frozen=True)
class LayerProposal:
    """Layers to try together, and the reason for them."""

    reason: str
    layers: Layers

    def with_share(self, share: float) -> Layers:
        """Return the layers with shares under which they all come together in `share` of the groups."""
        # Each layer draws its groups for itself, so their shares multiply.
        each = round(share ** (1 / len(self.layers)), 2)
        return [{**layer, "share": max(each, MIN_SHARE)} for layer in self.layers]


def require_training(settings: EvolveSettings) -> None:
    """Raise `InputError` if a proposer of layers alone is chosen, and no model trains at the gate."""
    if not settings.trains_at_the_gate:
        fix = "Leave evolve.frozen out" if settings.frozen else "Raise evolve.steps"
        raise InputError(f"{settings.proposer} proposes layers, which only train. {fix}.")


def easier_layers(evidence: Evidence) -> Iterator[LayerProposal]:
    """Help with the format of actions first, and then begin ever nearer to the end of a solution."""
    yield from format_layers(evidence)
    if not evidence.may_replay:
        return
    starts = [
        (f"Begin {leave} of {evidence.moves} moves from the end", {"kind": "start", "leave": leave})
        for leave in _moves_to_leave(evidence.moves)
    ]
    for reason, start in starts:
        yield LayerProposal(f"{reason}.", [start])
    if _could_add_example(evidence):
        for reason, start in starts:
            yield LayerProposal(f"{reason}, after an example.", [start, {"kind": "example"}])


def format_layers(evidence: Evidence) -> Iterator[LayerProposal]:
    """Help the model to write valid actions, with hints or with an example."""
    turns = [turn for episode in evidence.episodes for turn in episode.actions]
    mistake_rate = fmean(turn.is_bad for turn in turns) if turns else 0.0
    if mistake_rate >= MANY_MISTAKES and evidence.tools:
        yield LayerProposal(
            f"{mistake_rate:.0%} of actions are malformed or invalid. Say how to fix them.",
            [{"kind": "hints", "wean": evidence.may_replay}],
        )
    if _could_add_example(evidence):
        yield LayerProposal(
            "The prompt has no worked example. Show one in training.", [{"kind": "example", "wean": True}]
        )


def harder_layers(_: Evidence) -> Iterator[LayerProposal]:
    """Let actions fail, or chain tasks."""
    yield LayerProposal("Let a fifth of actions fail.", [{"kind": "errors", "rate": 0.2}])
    yield LayerProposal("Ask for two tasks in a row.", [{"kind": "link"}])
    yield LayerProposal("Let two actions in five fail.", [{"kind": "errors", "rate": 0.4}])


def _could_add_example(evidence: Evidence) -> bool:
    """Return whether the prompt has no few-shot example, and a reference solution could be played as one."""
    if not evidence.moves or not evidence.may_replay:
        return False
    prompts = [episode.actions[0].observation for episode in evidence.episodes if episode.actions]
    return all(message.speaker != "assistant" for prompt in prompts for message in prompt)


def _moves_to_leave(moves: int) -> Iterator[int]:
    """Yield how many moves to leave to the model, each time about two thirds of the last."""
    while moves > 1:
        moves = moves * 2 // 3
        yield moves
