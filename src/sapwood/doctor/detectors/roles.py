"""The detector of a team in which one role's advantages are on another scale than the rest."""

from collections import Counter
from collections.abc import Mapping
from statistics import median

from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, MissingData, RunStats
from sapwood.doctor.tallies.roles import RoleTally

RATIO = 3
BIAS = 0.5  # a role's mean advantage, as a share of their root mean square
SETTLING_STEPS = 20  # of a running baseline
MIN_TURNS = 30
MIN_GROUPS = 10
UNEVEN_GROUPS = 1 / 3


def role_imbalance(stats: RunStats) -> Detection | None:
    """Find a role whose gradient drowns another's."""
    roles = stats.require_episodes().roles
    if len(roles.rewards) < 2:
        return None
    sizes = _advantage_sizes(roles)
    evidence = _uneven_groups(roles) or _uneven_sizes(roles, sizes) or _opposite_signs(stats, sizes)
    if not evidence:
        return None
    norms = {role: curves["grad_norm"].mean for role, curves in stats.roles.items() if "grad_norm" in curves}
    if norms:
        listed = ", ".join(f"{role} {norm:.3g}" for role, norm in norms.items())
        evidence += f" Gradient norms: {listed}."
    return Detection(
        part="algorithm",
        # From rewards alone it is no warning, as the trainer may well be normalising them apart.
        severity="warning" if roles.advantages else "info",
        evidence=evidence,
        remedy=remedies.NORMALISE_BY_ROLE,
        onset=min(stats.tally.scored),
        numbers=sizes,
        examples=stats.examples("solved"),
    )


def _advantage_sizes(roles: RoleTally) -> dict[str, float]:
    """Return each role's root mean square advantage: as logged, or as one shared baseline would make it."""
    logged = roles.advantages or roles.rewards
    by_role = {role: moments for role, moments in logged.items() if moments.count >= MIN_TURNS}
    if len(by_role) < 2:
        raise MissingData("tasks")
    baseline = 0.0
    if not roles.advantages:
        total = sum(moments.total for moments in by_role.values())
        baseline = total / sum(moments.count for moments in by_role.values())
    return {role: moments.rms_about(baseline) for role, moments in by_role.items()}


def _uneven_groups(roles: RoleTally) -> str | None:
    # Over a whole run, groups that favour one role hide those that favour the other.
    uneven = [disparity for disparity in roles.disparities if disparity.ratio > RATIO]
    if len(uneven) < max(MIN_GROUPS, UNEVEN_GROUPS * len(roles.disparities)):
        return None
    ratio = median(disparity.ratio for disparity in uneven)
    pairs = Counter((disparity.widest, disparity.narrowest) for disparity in uneven)
    widest, narrowest = max(pairs, key=pairs.__getitem__)
    return (
        f"In {len(uneven)} of {len(roles.disparities)} groups, one role's advantages spread far wider than "
        f"another's: {ratio:.0f} times in the median, and most often "
        f"{widest}'s against {narrowest}'s. The first one's gradient drowns the other's."
    )


def _uneven_sizes(roles: RoleTally, sizes: Mapping[str, float]) -> str | None:
    most = max(sizes, key=sizes.__getitem__)
    least = min(sizes, key=sizes.__getitem__)
    if sizes[most] <= RATIO * sizes[least] or roles.learn_in_turn(most, least):
        return None
    what = "advantages are" if roles.advantages else "rewards lie from a shared baseline by"
    return (
        f"The role {most}'s {what} {sizes[most]:.3g} in root mean square, and {least}'s {sizes[least]:.3g}. "
        "The first one's gradient drowns the other's."
    )


def _opposite_signs(stats: RunStats, sizes: Mapping[str, float]) -> str | None:
    means = {}
    for role in sizes:
        curve = stats.roles.get(role, {}).get("advantage")
        if curve and len(curve) >= SETTLING_STEPS:
            means[role] = curve.tail.mean
    if not means:
        return None
    biases = {role: mean / sizes[role] for role, mean in means.items()}
    up = max(biases, key=biases.__getitem__)
    down = min(biases, key=biases.__getitem__)
    if means[up] <= BIAS * sizes[up] or -means[down] <= BIAS * sizes[down]:
        return None
    return (
        f"Lately the role {up}'s mean advantage is {means[up]:+.3g}, and {down}'s {means[down]:+.3g}. "
        "Turns are credited for their role, and not for what they did."
    )
