"""A proposer is a function of the `Evidence`. It gives proposals, the most promising first."""

from collections.abc import Mapping

from sapwood.evolve.candidates.proposals import Proposer
from sapwood.evolve.proposers import envgen, envrigger, hsi, model, rules

PROPOSERS: Mapping[str, Proposer] = {
    "envgen": envgen.envgen,
    "envrigger": envrigger.envrigger,
    "hsi": hsi.hsi,
    "model": model.model,
    "rules": rules.rules,
}
