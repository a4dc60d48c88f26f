"""Layers that make tasks easier or harder, those that change least first."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from sapwood.evolve.candidates.proposals import Evidence, Layers

MANY_MISTAKES = 0.1  # of the turns


@dataclass(frozen=True)
class LayerProposal:
    reason: str
    layers: Layers

    def shared(self, share: float) -> Layers:
        """Each layer draws its groups for itself, so all come together in `share` of them."""
        return [
            {**layer, "share": round(share ** (1 / len(self.layers)), 2) or 0.01} for layer in self.layers
        ]


def easier(evidence: Evidence) -> Iterator[LayerProposal]:
    yield from in_right_form(evidence)
    for example in ([], [{"kind": "example"}])[: 1 + _lacks_examples(evidence)]:
        for leave in _rungs(evidence.moves * evidence.may_replay):
            reason = (
                f"Begin {leave} of {evidence.moves} moves from the end{', after an example' * len(example)}."
            )
            yield LayerProposal(reason, [{"kind": "start", "leave": leave}, *example])


def in_right_form(evidence: Evidence) -> Iterator[LayerProposal]:
    mistakes = fmean([turn.is_bad for episode in evidence.episodes for turn in episode.actions] or [0])
    if mistakes >= MANY_MISTAKES and evidence.tools:
        yield LayerProposal(
            f"{mistakes:.0%} of actions are malformed or invalid. Say how to mend them.",
            [{"kind": "hints", "wean": evidence.may_replay}],
        )
    if _lacks_examples(evidence):
        yield LayerProposal(
            "The prompt has no worked example. Show one in training.", [{"kind": "example", "wean": True}]
        )


def harder(_: Evidence) -> Iterator[LayerProposal]:
    yield LayerProposal("Let a fifth of actions fail.", [{"kind": "errors", "rate": 0.2}])
    yield LayerProposal("Ask for two tasks in a row.", [{"kind": "link"}])
    yield LayerProposal("Let two actions in five fail.", [{"kind": "errors", "rate": 0.4}])


def _lacks_examples(evidence: Evidence) -> bool:
    openings = (turn.observation for episode in evidence.episodes for turn in episode.actions[:1])
    can_show = bool(evidence.moves) and evidence.may_replay
    return can_show and all(message.speaker != "assistant" for one in openings for message in one)


def _rungs(moves: int) -> Iterator[int]:
    """How many moves to leave to the model. Each rung leaves about two thirds of the last."""
    while moves > 1:
        yield (moves := moves * 2 // 3)
