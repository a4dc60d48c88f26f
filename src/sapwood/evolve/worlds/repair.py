"""A round of repairs. Each fault gets patches until one mends it, and they stay if the claims then pass."""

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
from sapwood.evolve.candidates.proposer_model import asking
from sapwood.evolve.describe import as_reason, describe_candidate
from sapwood.evolve.search import Search
from sapwood.evolve.worlds.inspection import inspect_world
from sapwood.evolve.worlds.prompts import again, patch_in, to_repair
from sapwood.evolve.worlds.rules import mends
from sapwood.evolve.worlds.validation import why_not_a_repair
from sapwood.runs.archive import Archive, Candidate, Round
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.models import with_tiny_of
from sapwood.worlds.checks.audit import Fault
from sapwood.worlds.checks.findings import as_findings

log = logging.getLogger(__name__)

Offer = tuple[str, Patch | InputError]  # a reason, and what came with it


def repair(search: Search, step: int, episodes: Sequence[Episode]) -> None:
    """One round on the world itself, which needs no model and no rollout of its own."""
    archive, recipe = search.archive, search.winner
    if any(one.step == step for one in archive.rounds):
        return
    done = _Repairs(recipe, archive, step, episodes).round()
    if step and recipe.model.name == TINY and (adopted := [one for one in done.candidates if one.adopted]):
        with open_run(recipe) as run:  # or the new world would get a warm start of its own
            adopted[0].changes["model.name"] = with_tiny_of(run, recipe).model.name
    archive.rounds.append(done)
    search.save()
    for candidate in done.candidates:
        log.info("%s", describe_candidate(candidate))


class _Repairs:
    """`episodes` are those that training has played in the world as `recipe` has it."""

    def __init__(self, recipe: Recipe, archive: Archive, step: int, episodes: Sequence[Episode]) -> None:
        self._recipe, self._archive, self._step, self._episodes = recipe, archive, step, episodes
        self._found = inspect_world(recipe, episodes)

    def round(self) -> Round:
        settings = self._recipe.evolve
        findings = as_findings(self._found.shown, "")
        log.info("After step %d the world has %d faults.", self._step, len(findings))
        ids = list(dict.fromkeys(finding.id for finding in findings))
        done = Round(self._step, 0, self._archive.winner, ids, None, 0, [])
        rng = random.Random(derive_seed(self._recipe.seed, "repairs", self._step))
        tried = set[Patch]()
        with asking(self._recipe, rng) as ask, metered(done.usage):
            offers = self._offers(ask if settings.model else None, done.candidates)
            while len(done.candidates) < settings.proposals:
                with metered(Usage()) as usage:
                    reason, patch = next(offers, ("", None))
                if patch is None:
                    break
                if patch not in tried:
                    tried.update([patch] if isinstance(patch, Patch) else [])
                    done.candidates.append(self._candidate(reason, patch, done))
                    done.candidates[-1].drafting = usage
        for candidate in [one for one in done.candidates if one.verdict == "kept"]:
            candidate.problem = self._found.shortfall
            candidate.adopted = not candidate.problem
            candidate.verdict = "better" if candidate.adopted else "screened_out"
        return done

    def _offers(self, ask: AskModel | None, candidates: Sequence[Candidate]) -> Iterator[Offer]:
        """The user's own, then the rules', and a model's for what is left."""
        applied = self._recipe.env.patches
        for number, patch in enumerate(self._recipe.evolve.patches):
            if patch not in applied:
                yield f"evolve.patches.{number}", patch
        for fault in self._found.shown:
            yield from (offer for offer in mends(fault, self._found) if self._has(fault))
        if ask:
            yield from self._written(ask, candidates)

    def _written(self, ask: AskModel, candidates: Sequence[Candidate]) -> Iterator[Offer]:
        """`candidates` grows by each offer that is new, and so tells why it failed."""
        for fault in self._found.shown:
            messages = opening = to_repair(fault, self._found)
            for _ in range(self._recipe.evolve.rounds if self._has(fault) else 0):
                (reply,) = ask([messages])
                try:
                    offer: Offer = fault.evidence, patch_in(reply)
                except InputError as error:
                    offer = reply, error
                yield offer
                if not self._has(fault):
                    break
                messages = again(opening, reply, candidates[-1].problem or "The fault is still there.")

    def _has(self, fault: Fault) -> bool:
        return any(one.evidence == fault.evidence for one in self._found.depth.faults)

    def _candidate(self, reason: str, patch: Patch | InputError, done: Round) -> Candidate:
        parent = next((one.id for one in reversed(done.candidates) if one.verdict == "kept"), done.parent)
        number = len(self._archive.candidates) + len(done.candidates) + 1
        candidate = Candidate(number, parent, as_reason(reason), {}, "invalid")
        try:
            if isinstance(patch, InputError):
                raise patch
            candidate.changes = {"env.patches": [one.written() for one in (*self._recipe.env.patches, patch)]}
            found = inspect_world(recipe := amended(self._recipe, candidate.changes), self._episodes)
        except InputError as error:
            candidate.problem = as_reason(error)
            return candidate
        candidate.problem = why_not_a_repair(self._found, found)
        candidate.verdict = "screened_out" if candidate.problem else "kept"
        if not candidate.problem:
            self._recipe, self._found = recipe, found
        return candidate
