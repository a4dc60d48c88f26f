"""A round of repairs. Each fault gets patches until one fixes it, and they stay if the claims then pass."""

import logging
import random
from collections.abc import Iterator, Sequence

from sapwood.config.loader import amended
from sapwood.config.patches import Patch
from sapwood.config.settings import TINY, Recipe
from sapwood.core.digest import derive_seed
from sapwood.core.episode import Episode
from sapwood.core.errors import InputError
from sapwood.core.usage import Usage, metered
from sapwood.evolve.candidates.proposals import AskModel
from sapwood.evolve.candidates.proposer_model import open_standalone_model
from sapwood.evolve.describe import for_archive, log_candidates
from sapwood.evolve.search import RecipeSearch
from sapwood.evolve.worlds.inspection import inspect_world
from sapwood.evolve.worlds.prompts import patch_in, repair_prompt, retry_prompt
from sapwood.evolve.worlds.rules import rule_based_patches
from sapwood.evolve.worlds.validation import why_not_a_repair
from sapwood.runs.archive import Archive, Candidate, Round
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.models import with_tiny_of
from sapwood.worlds.checks.audit import Fault
from sapwood.worlds.checks.findings import as_findings

log = logging.getLogger(__name__)

PatchProposal = tuple[str, Patch | InputError]  # a reason, with a patch or with why none could be read


def repair_world(search: RecipeSearch, step: int, episodes: Sequence[Episode]) -> None:
    """Add a round of repairs to the search, unless it has one at `step`. It takes no rollouts.

    `episodes` are those that training has played in the world as it is now.
    """
    archive = search.archive
    if any(past.step == step for past in archive.rounds):
        return
    recipe = search.winner
    new_round = _WorldRepairer(recipe, archive, step, episodes).run_round()

    # A run that has begun must keep its `tiny`, or the repaired world would get a warm start of its own.
    adopted = [candidate for candidate in new_round.candidates if candidate.adopted]
    if step and adopted and recipe.model.name == TINY:
        with open_run(recipe) as run:
            adopted[0].changes["model.name"] = with_tiny_of(run, recipe).model.name

    archive.rounds.append(new_round)
    search.save()
    log_candidates(new_round.candidates)


class _WorldRepairer:
    """Tries patches one after the other. Each that is kept becomes part of the world that the next meets."""

    def __init__(self, recipe: Recipe, archive: Archive, step: int, episodes: Sequence[Episode]) -> None:
        self._recipe = recipe
        self._archive = archive
        self._step = step
        self._episodes = episodes
        self._inspection = inspect_world(recipe, episodes)

    def run_round(self) -> Round:
        settings = self._recipe.evolve
        findings = as_findings(self._inspection.visible_faults, "")
        log.info("After step %d the world has %d faults.", self._step, len(findings))
        new_round = Round(
            step=self._step,
            steps=0,
            parent=self._archive.winner,
            findings=list(dict.fromkeys(finding.id for finding in findings)),
            success=None,
            rollouts=0,
            candidates=[],
        )

        rng = random.Random(derive_seed(self._recipe.seed, "repairs", self._step))
        tried: set[Patch] = set()
        with open_standalone_model(self._recipe, rng) as ask, metered(new_round.usage):
            proposals = self._proposals(ask if settings.model else None, new_round.candidates)
            while len(new_round.candidates) < settings.proposals:
                with metered(Usage()) as usage:
                    proposal = next(proposals, None)
                if proposal is None:
                    break
                reason, patch = proposal
                if isinstance(patch, Patch):
                    # The same rule may answer several faults with the same patch.
                    if patch in tried:
                        continue
                    tried.add(patch)
                candidate = self._try_patch(reason, patch, new_round)
                candidate.drafting = usage
                new_round.candidates.append(candidate)

        # It may take several patches before enough claims pass, so they are adopted together or not at all.
        for candidate in new_round.candidates:
            if candidate.verdict == "kept":
                candidate.problem = self._inspection.claims_problem
                candidate.adopted = not candidate.problem
                candidate.verdict = "better" if candidate.adopted else "screened_out"
        return new_round

    def _proposals(self, ask: AskModel | None, candidates: Sequence[Candidate]) -> Iterator[PatchProposal]:
        """Yield the user's own patches, then the rules', and a model's for the faults that are left."""
        applied = self._recipe.env.patches
        for number, patch in enumerate(self._recipe.evolve.patches):
            if patch not in applied:
                yield f"evolve.patches.{number}", patch

        for fault in self._remaining_faults():
            for proposal in rule_based_patches(fault, self._inspection):
                # The caller tries each patch before it asks for the next, so an earlier one may have worked.
                if self._still_has(fault):
                    yield proposal

        if ask:
            for fault in self._remaining_faults():
                yield from self._model_proposals(fault, ask, candidates)

    def _model_proposals(
        self, fault: Fault, ask: AskModel, candidates: Sequence[Candidate]
    ) -> Iterator[PatchProposal]:
        """Ask up to `evolve.rounds` times. `candidates` grows with each new patch, and says why it failed."""
        prompt = repair_prompt(fault, self._inspection)
        messages = prompt
        for _ in range(self._recipe.evolve.rounds):
            (reply,) = ask([messages])
            try:
                proposal: PatchProposal = fault.evidence, patch_in(reply)
            except InputError as error:
                proposal = reply, error
            yield proposal
            if not self._still_has(fault):
                return
            messages = retry_prompt(prompt, reply, candidates[-1].problem or "The fault is still there.")

    def _remaining_faults(self) -> Iterator[Fault]:
        """Yield each fault as it stands when its turn comes, unless a patch has repaired it by then."""
        for fault in self._inspection.visible_faults:
            # A patch that was kept meanwhile may have removed tasks that `fault` names, so look it up again.
            present = {other.evidence: other for other in self._inspection.visible_faults}
            if fault.evidence in present:
                yield present[fault.evidence]

    def _still_has(self, fault: Fault) -> bool:
        # Faults have no ids, so their evidence tells them apart.
        return any(other.evidence == fault.evidence for other in self._inspection.depth.faults)

    def _try_patch(self, reason: str, patch: Patch | InputError, new_round: Round) -> Candidate:
        kept_ids = [candidate.id for candidate in new_round.candidates if candidate.verdict == "kept"]
        candidate = Candidate(
            id=len(self._archive.candidates) + len(new_round.candidates) + 1,
            parent=kept_ids[-1] if kept_ids else new_round.parent,
            reason=for_archive(reason),
            changes={},
            verdict="invalid",
        )
        if isinstance(patch, InputError):
            candidate.problem = for_archive(patch)
            return candidate

        try:
            patches = (*self._recipe.env.patches, patch)
            candidate.changes = {"env.patches": [applied.written() for applied in patches]}
            patched_recipe = amended(self._recipe, candidate.changes)
            inspection = inspect_world(patched_recipe, self._episodes)
        except InputError as error:
            candidate.problem = for_archive(error)
            return candidate

        candidate.problem = why_not_a_repair(self._inspection, inspection)
        if candidate.problem:
            candidate.verdict = "screened_out"
        else:
            candidate.verdict = "kept"
            self._recipe = patched_recipe
            self._inspection = inspection
        return candidate
