"""The doctor's fixes, and the layers that suit its findings. It needs no language model."""

from collections.abc import Callable, Iterator, Mapping

from sapwood.core.finding import Finding
from sapwood.evolve.proposals import Evidence, Proposal
from sapwood.evolve.proposers.rigs import Rig, easier, harder, in_right_form

LAYERS: Mapping[str, Callable[[Evidence], Iterator[Rig]]] = {
    "all_fail_groups": easier,
    "all_pass_groups": harder,
    "invalid_actions": in_right_form,
}
# Shaping can be behind these. Its weights belong to the verifier, but an algorithm is free to ignore it.
OF_SHAPING = ("dense_reward_collapse", "gradient_blowup")


def rules(evidence: Evidence) -> Iterator[Proposal]:
    """For the causes. Their effects get a turn once that has failed, or if no cause has a fix."""
    findings, settings = list(filter(has_fix, evidence.findings)), evidence.recipe.evolve
    causes = [finding for finding in findings if not finding.caused_by]
    treated = findings if evidence.tried or not causes else causes
    for finding in treated:
        if changes := _open_settings(finding):
            yield Proposal(f"{finding.id}: {finding.evidence}", settings=changes)
    is_shaped = any(episode.score and episode.score.shaping for episode in evidence.episodes)
    for finding in treated:
        if finding.id in OF_SHAPING and is_shaped and not settings.frozen:
            yield Proposal(
                f"{finding.id}: Learn from success alone.", settings={"algorithm.name": "signbalance"}
            )
    for finding in treated:
        for rig in LAYERS[finding.id](evidence) if finding.id in LAYERS and not settings.frozen else ():
            yield Proposal(f"{finding.id}: {rig.reason}", rig.shared(settings.share))


def has_fix(finding: Finding) -> bool:
    return bool(_open_settings(finding)) or finding.id in LAYERS


def _open_settings(finding: Finding) -> dict[str, object]:
    """The weights of an environment's rewards are part of its verifier."""
    return {key: value for key, value in finding.settings.items() if not key.startswith("env.")}
