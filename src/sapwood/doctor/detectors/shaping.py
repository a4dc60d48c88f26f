"""The rewards beside success do harm, or do nothing."""

import re

from sapwood.doctor import remedies
from sapwood.doctor.detectors.symptoms import collapse_of
from sapwood.doctor.run_stats import Detection, MissingData, RunStats

SHAPED_GROUPS = 0.2
MIN_CONSTANT_STEPS = 5
MIN_CONSTANT_EPISODES = 30
# Penalties and counts of mishaps, which a sound run keeps at 0.
_PENALTY = re.compile("penal|overlong|violat|error|fail|timeout|trunc|abort|invalid|^(num|n|is|has)_", re.I)


def dense_reward_collapse(chart: RunStats) -> Detection | None:
    """Of three signs it takes two: success has fallen, shaping has risen, and shaping is blown up."""
    if not chart.channels:
        raise MissingData("channels")
    if chart.channels.keys() == {chart.success_channel}:
        return None
    success = chart.need("channels", "success")
    groups = chart.tally.groups
    rising = chart.rising_channel
    shift = chart.need_trend(success.shift)
    fall = collapse_of(chart, success)
    shaped = groups.shaped.curve().mean if groups.shaped else 0.0
    pull, usual = groups.shaped_pull, groups.mixed_pull
    is_blown_up = shaped >= SHAPED_GROUPS and pull.mean is not None and pull.mean >= (usual.mean or 0) / 2
    # Advantages that are logged and small acquit the normalisation.
    if (
        sum(map(bool, (fall, rising, is_blown_up))) < 2
        or (pull.mean and not is_blown_up)
        or chart.is_learning
    ):
        return None
    course = fall or shift
    numbers = {"success_before": course.before, "success_after": course.after}
    evidence = f"Success went from {course.before:.2f} to {course.after:.2f}."
    if rising:
        curve = chart.channels[rising]
        evidence += f" The channel {rising} rose from {curve.head.mean:.3g} to {curve.tail.mean:.3g}."
    if is_blown_up:
        numbers |= {"shaped_groups": shaped, "their_advantage": pull.mean or 0, "usual": usual.mean or 0}
        evidence += (
            f" In {shaped:.0%} of groups all episodes failed, and shaping alone gave them advantages of "
            f"{pull.mean:.2f} on average."
        )
        if usual.mean is not None:
            evidence += f" Groups with a success had {usual.mean:.2f}."
    return Detection(
        "algorithm",
        "critical" if fall else "warning",
        evidence,
        remedies.MEAN_ONLY,
        groups.shaped.curve().high_since() if is_blown_up else success.steps[success.change_point(-1)],
        numbers,
        chart.examples("failed"),
    )


def dead_reward(chart: RunStats) -> Detection | None:
    if not chart.channels:
        raise MissingData("channels")
    if not chart.is_training and chart.tally.episodes < MIN_CONSTANT_EPISODES:
        raise MissingData("tasks")
    long = {
        name: c for name, c in chart.channels.items() if len(c) >= MIN_CONSTANT_STEPS or not chart.is_training
    }
    if not long:
        raise MissingData("steps")
    constant = {
        name: curve.values[0]
        for name, curve in long.items()
        if max(curve.values) - min(curve.values) < 1e-9 and len(chart.tally.channel_values.get(name, ())) < 2
        if name != chart.success_channel or not chart.tally.episodes  # which say more of that
    }
    if not constant:
        return None
    is_never_paid = any(value == 0 and not _PENALTY.search(name) for name, value in constant.items())
    named = ", and ".join(f"{name} is always {value:g}" for name, value in constant.items())
    return Detection(
        "verifier",
        "warning" if is_never_paid else "info",
        f"The reward {named}. A constant reward teaches nothing.",
        remedies.MEND_CHANNEL,
        min(long[name].steps[0] for name in constant),
        constant,
        chart.examples("solved") or chart.examples("failed"),
    )
