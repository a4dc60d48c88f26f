"""One role of a team is credited on another scale than the rest."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import median

from sapwood.core.finding import Severity
from sapwood.doctor import remedies
from sapwood.doctor.run_stats import Detection, MissingData, RunStats
from sapwood.doctor.tallies.roles import Roles

RATIO = 3
LEANING = 0.5  # a role's mean advantage, as a share of their root mean square
SETTLING_STEPS = 20  # of a running baseline
MIN_TURNS = 30
MIN_GROUPS = 10
UNEVEN_GROUPS = 1 / 3


def role_imbalance(chart: RunStats) -> Detection | None:
    """By the advantages if they are logged, and else by what one baseline for all roles would make them."""
    roles = chart.need_episodes().roles
    if len(roles.rewards) < 2:
        return None
    moments = {role: m for role, m in (roles.advantages or roles.rewards).items() if m.count >= MIN_TURNS}
    if len(moments) < 2:
        raise MissingData("tasks")
    mean = sum(m.total for m in moments.values()) / sum(m.count for m in moments.values())
    sizes = {role: math.sqrt(m.spread_about(0 if roles.advantages else mean)) for role, m in moments.items()}
    if not (evidence := _in_groups(roles) or _in_size(roles, sizes) or _in_sign(chart, sizes)):
        return None
    norms = {role: curves["grad_norm"].mean for role, curves in chart.roles.items() if "grad_norm" in curves}
    if norms:
        evidence += f" Gradient norms: {', '.join(f'{role} {norm:.3g}' for role, norm in norms.items())}."
    # From rewards alone, the trainer may well be normalising them apart.
    severity: Severity = "warning" if roles.advantages else "info"
    onset = min(chart.tally.scored)
    return Detection(
        "algorithm", severity, evidence, remedies.NORMALISE_BY_ROLE, onset, sizes, chart.examples("solved")
    )


def _in_groups(roles: Roles) -> str | None:
    """Over a whole run, groups that favour one role hide those that favour the other."""
    uneven = [one for one in roles.disparities if one.ratio > RATIO]
    if len(uneven) < max(MIN_GROUPS, UNEVEN_GROUPS * len(roles.disparities)):
        return None
    (((widest, narrowest), _),) = Counter((one.widest, one.narrowest) for one in uneven).most_common(1)
    return (
        f"In {len(uneven)} of {len(roles.disparities)} groups, one role's advantages spread far wider than "
        f"another's: {median(one.ratio for one in uneven):.0f} times in the median, and most often "
        f"{widest}'s against {narrowest}'s. The first one's gradient drowns the other's."
    )


def _in_size(roles: Roles, sizes: Mapping[str, float]) -> str | None:
    most = max(sizes, key=sizes.__getitem__)
    least = min(sizes, key=sizes.__getitem__)
    if sizes[most] <= RATIO * sizes[least] or roles.take_turns(most, least):
        return None
    what = "advantages are" if roles.advantages else "rewards lie from a shared baseline by"
    return (
        f"The role {most}'s {what} {sizes[most]:.3g} in root mean square, and {least}'s {sizes[least]:.3g}. "
        "The first one's gradient drowns the other's."
    )


def _in_sign(chart: RunStats, sizes: Mapping[str, float]) -> str | None:
    curves = {role: chart.roles.get(role, {}).get("advantage") for role in sizes}
    if not (means := {role: c.tail.mean for role, c in curves.items() if c and len(c) >= SETTLING_STEPS}):
        return None
    up, down = (pick(means, key=lambda role: means[role] / sizes[role]) for pick in (max, min))
    if means[up] <= LEANING * sizes[up] or -means[down] <= LEANING * sizes[down]:
        return None
    return (
        f"Lately the role {up}'s mean advantage is {means[up]:+.3g}, and {down}'s {means[down]:+.3g}. "
        "Turns are credited for their role, and not for what they did."
    )
