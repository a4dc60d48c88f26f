"""The doctor's fixes, and the methods and layers that suit its findings. It needs no language model."""

from collections.abc import Callable, Iterator, Mapping

from sapwood.config.algorithms import AlgorithmSettings
from sapwood.config.stages import stages_of
from sapwood.core.finding import Finding
from sapwood.evolve.candidates.proposals import Evidence, Proposal
from sapwood.evolve.experiments.start_point import MOST_STEPS
from sapwood.evolve.proposers.layers import LayerProposal, easier, harder, in_right_form


def rules(evidence: Evidence) -> Iterator[Proposal]:
    """For the causes. Their effects get a turn once that has failed, or if no cause has a fix."""
    findings = list(filter(has_fix, evidence.findings))
    settings = evidence.recipe.evolve
    causes = [finding for finding in findings if not finding.caused_by]
    treated = findings if evidence.tried or not causes else causes
    for finding in treated:
        if changes := _open_settings(finding):
            yield Proposal(f"{finding.id}: {finding.evidence}", settings=changes)
    if not settings.trains_at_the_gate:
        return
    for finding in treated:
        if finding.id in METHODS and (method := METHODS[finding.id](evidence)):
            yield Proposal(f"{finding.id}: {method.reason}", settings=method.settings)
    for finding in treated:
        if finding.id in LAYERS:
            for rig in LAYERS[finding.id](evidence):
                yield Proposal(f"{finding.id}: {rig.reason}", rig.shared(settings.share))


def has_fix(finding: Finding) -> bool:
    return bool(_open_settings(finding)) or finding.id in METHODS or finding.id in LAYERS


def _open_settings(finding: Finding) -> dict[str, object]:
    """The weights of an environment's rewards are part of its verifier."""
    return {key: value for key, value in finding.settings.items() if not key.startswith("env.")}


def _without_shaping(evidence: Evidence) -> Proposal | None:
    if not any(episode.score and episode.score.shaping for episode in evidence.episodes):
        return None
    has_own_plan = evidence.recipe.algorithm.plan != AlgorithmSettings().plan  # which a new name would reset
    key = "algorithm.credit" if has_own_plan else "algorithm.name"
    return Proposal("Learn from success alone.", settings={key: "signbalance"})


def _imitating_first(evidence: Evidence) -> Proposal | None:
    """For half of the steps that the gate sees. Imitation bears larger updates than rewards do, and more."""
    recipe, done = evidence.recipe, evidence.step
    steps = min(recipe.evolve.steps or MOST_STEPS, recipe.steps - done) // 2
    if (
        not (evidence.moves and evidence.may_replay and steps and recipe.learner.lr)
        or len(stages_of(recipe)) > 1
    ):
        return None
    algorithm = {"name": "sft", "minibatches": 4}
    lr = float(f"{3 * recipe.learner.lr:.3g}")
    stages = [
        *[{"steps": done}] * bool(done),
        {"steps": steps, "algorithm": algorithm, "learner": {"lr": lr}},
    ]
    return Proposal("Imitate the reference solutions first.", settings={"stages": stages})


METHODS: Mapping[str, Callable[[Evidence], Proposal | None]] = {
    "all_fail_groups": _imitating_first,
    "dense_reward_collapse": _without_shaping,
    "gradient_blowup": _without_shaping,
}
LAYERS: Mapping[str, Callable[[Evidence], Iterator[LayerProposal]]] = {
    "all_fail_groups": easier,
    "all_pass_groups": harder,
    "invalid_actions": in_right_form,
}
