"""A proposer that reads no diagnosis."""

from collections.abc import Iterator

from sapwood.evolve import Evidence, Proposal


def at_random(evidence: Evidence) -> Iterator[Proposal]:
    """The kinds of layer that `envrigger` has, in any order, with any values, and weaned or not."""
    rng = evidence.rng
    layers = [
        {"kind": "start", "leave": rng.randrange(1, evidence.moves)},
        {"kind": "errors", "rate": rng.choice([0.2, 0.4])},
        {"kind": "link"},
        {"kind": "hints", "wean": rng.random() < 0.5},
        {"kind": "example", "wean": rng.random() < 0.5},
    ]
    for layer in rng.sample(layers, len(layers)):
        yield Proposal("At random.", [layer | {"share": evidence.recipe.evolve.share}])
