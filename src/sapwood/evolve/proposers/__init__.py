"""The built-in proposers. Each is a function of the `Evidence`, and gives its most promising ideas first.

rules      The doctor's fixes, and the methods and `layers` that suit its findings.
envrigger  `layers` that bring tasks into the band, or for a frozen model the `notes` that come of them.
envgen     A mix of an environment's options.
model      Layers that a language model writes.
hsi        One edit of the harness at a time, from `edits` or, with a language model, from `rewrites`.

A proposer that needs certain settings has a `check` in its module, which runs before the search plays.
"""

from collections.abc import Callable, Mapping

from sapwood.config.settings import Recipe
from sapwood.evolve.candidates.proposals import Proposer
from sapwood.evolve.proposers import envgen, envrigger, hsi, model, rules

PROPOSERS: Mapping[str, Proposer] = {
    "envgen": envgen.envgen,
    "envrigger": envrigger.envrigger,
    "hsi": hsi.hsi,
    "model": model.model,
    "rules": rules.rules,
}
CHECKS: Mapping[str, Callable[[Recipe], None]] = {
    "envgen": envgen.check,
    "hsi": hsi.check,
    "model": model.check,
}
