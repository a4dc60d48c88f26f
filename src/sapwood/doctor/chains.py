"""Ordering findings into chains, each from a cause to its effects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sapwood.core.finding import Finding

# The effects of a run without success, of a policy that has gone wrong, and of a reward that is too easy.
_NO_SUCCESS = {"all_fail_groups", "entropy_collapse", "dead_reward", "reward_collapse", "plateau"}
_BAD_POLICY = _NO_SUCCESS | {"invalid_actions", "repeated_actions", "length_drift", "truncation"}
_EASY_REWARD = {"all_pass_groups", "entropy_collapse", "length_drift", "plateau"}
# The findings that each one can cause.
EFFECTS = {
    "grader_rejects_correct": _NO_SUCCESS | {"broken_tasks"},
    "broken_tool": _BAD_POLICY | {"broken_tasks", "shallow_env"},
    "broken_tasks": {"all_fail_groups", "plateau"},
    "reward_hacking": _BAD_POLICY
    | _EASY_REWARD
    | {"guessable_answers", "shallow_env", "dense_reward_collapse"},
    "guessable_answers": _EASY_REWARD | {"shallow_env"},
    "shallow_env": _BAD_POLICY | _EASY_REWARD,
    "narrow_tasks": _EASY_REWARD | {"all_fail_groups"},
    "sampler_mismatch": _BAD_POLICY | {"gradient_blowup"},
    "role_imbalance": _BAD_POLICY | {"gradient_blowup"},
    "gradient_blowup": _BAD_POLICY,
    "dense_reward_collapse": _BAD_POLICY,
    "invalid_actions": _BAD_POLICY - {"invalid_actions"},
    "repeated_actions": _NO_SUCCESS | {"length_drift", "truncation"},
    "length_drift": _NO_SUCCESS | {"truncation"},
    "truncation": _NO_SUCCESS,
    "entropy_collapse": {"all_fail_groups", "plateau"},
    "dead_reward": {"plateau"},
    "all_fail_groups": {"reward_collapse", "plateau"},
    "reward_collapse": {"plateau"},
}
_RANK = {"critical": 0, "warning": 1, "info": 2}


def in_chains(findings: Sequence[Finding], slack: int) -> list[Finding]:
    """Give each finding its cause, and return them chain by chain, the most severe chain first.

    `findings` come in the detectors' order. An onset is only known to within `slack` steps.
    """
    linked: list[Finding] = []
    for finding in findings:
        # The detectors run from cause to effect, so the last of the possible causes is the most direct.
        causes = [earlier.id for earlier in linked if _can_cause(earlier, finding, slack)]
        nearest = causes[-1] if causes else None
        linked.append(replace(finding, caused_by=nearest))

    def with_effects(finding: Finding) -> Iterator[Finding]:
        yield finding
        for effect in linked:
            if effect.caused_by == finding.id:
                yield from with_effects(effect)

    def rank(chain: list[Finding]) -> int:
        # A fault that began after a symptom is not its cause, but can still be what made it severe.
        root = chain[0]
        worsened = EFFECTS.get(root.id, ()) if root.severity != "info" else ()
        return min(
            _RANK[finding.severity] for finding in linked if finding in chain or finding.id in worsened
        )

    chains = [list(with_effects(finding)) for finding in linked if finding.caused_by is None]
    chains.sort(key=rank)
    return [finding for chain in chains for finding in chain]


def _can_cause(cause: Finding, effect: Finding, slack: int) -> bool:
    is_in_time = (cause.onset_step or 0) <= (effect.onset_step or 0) + slack
    return cause.severity != "info" and effect.id in EFFECTS.get(cause.id, ()) and is_in_time
