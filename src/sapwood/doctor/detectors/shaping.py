"""Detectors of rewards beside success that do harm, or do nothing."""

import re

from sapwood.doctor import remedies
from sapwood.doctor.detectors.symptoms import collapse_of
from sapwood.doctor.run_stats import Detection, MissingData, RunStats

SHAPED_GROUPS = 0.2  # the share in which all episodes fail, and shaping alone ranks them
MIN_CONSTANT_STEPS = 5
MIN_CONSTANT_EPISODES = 30
ROUNDING = 1e-9
# Penalties and counts of mishaps, which a sound run keeps at 0.
_PENALTY = re.compile("penal|overlong|violat|error|fail|timeout|trunc|abort|invalid|^(num|n|is|has)_", re.I)


def dense_reward_collapse(stats: RunStats) -> Detection | None:
    """Find a small shaping reward that dividing by a group's deviation has made as strong as success.

    It takes two of three signs: success has fallen, shaping has risen, and its advantages are amplified.
    """
    if not stats.channels:
        raise MissingData("channels")
    if stats.channels.keys() == {stats.success_channel}:
        return None
    success = stats.require("channels", "success")
    shift = stats.require_shift(success)
    fall = collapse_of(stats, success)
    rising = stats.rising_channel

    groups = stats.tally.groups
    shaped_share = groups.shaped.curve().mean if groups.shaped else 0.0
    advantage = groups.shaped_advantage.mean
    usual = groups.mixed_advantage.mean
    # Shaping is amplified if it alone gives advantages at least half as large as success does.
    is_amplified = shaped_share >= SHAPED_GROUPS and advantage is not None and advantage >= (usual or 0) / 2
    signs = [sign for sign in (fall, rising, is_amplified) if sign]
    if len(signs) < 2 or stats.is_learning:
        return None
    if advantage and not is_amplified:  # advantages that are logged and small clear the normalisation
        return None

    change = fall or shift
    numbers = {"success_before": change.before, "success_after": change.after}
    evidence = f"Success went from {change.before:.2f} to {change.after:.2f}."
    if rising:
        curve = stats.channels[rising]
        evidence += f" The channel {rising} rose from {curve.head.mean:.3g} to {curve.tail.mean:.3g}."
    if is_amplified:
        onset = groups.shaped.curve().high_since()
        numbers |= {"shaped_groups": shaped_share, "their_advantage": advantage or 0, "usual": usual or 0}
        evidence += (
            f" In {shaped_share:.0%} of groups all episodes failed, and shaping alone gave them advantages "
            f"of {advantage:.2f} on average."
        )
        if usual is not None:
            evidence += f" Groups with a success had {usual:.2f}."
    else:
        onset = success.steps[success.change_point(-1)]
    return Detection(
        part="algorithm",
        severity="critical" if fall else "warning",
        evidence=evidence,
        remedy=remedies.MEAN_ONLY,
        onset=onset,
        numbers=numbers,
        examples=stats.examples("failed"),
    )


def dead_reward(stats: RunStats) -> Detection | None:
    """Find a term of the reward that never varies."""
    if not stats.channels:
        raise MissingData("channels")
    curves = stats.channels
    if stats.is_training:
        curves = {name: curve for name, curve in curves.items() if len(curve) >= MIN_CONSTANT_STEPS}
        if not curves:
            raise MissingData("steps")
    elif stats.tally.episodes < MIN_CONSTANT_EPISODES:
        raise MissingData("tasks")

    constant = {}
    for name, curve in curves.items():
        if name == stats.success_channel and stats.tally.episodes:
            continue  # the checks of episodes say more of a constant success
        has_constant_mean = max(curve.values) - min(curve.values) < ROUNDING
        varies_by_episode = len(stats.tally.channel_values.get(name, ())) > 1
        if has_constant_mean and not varies_by_episode:
            constant[name] = curve.values[0]
    if not constant:
        return None
    is_never_paid = any(value == 0 and not _PENALTY.search(name) for name, value in constant.items())
    named = ", and ".join(f"{name} is always {value:g}" for name, value in constant.items())
    return Detection(
        part="verifier",
        severity="warning" if is_never_paid else "info",
        evidence=f"The reward {named}. A constant reward teaches nothing.",
        remedy=remedies.FIX_CHANNEL,
        onset=min(curves[name].steps[0] for name in constant),
        numbers=constant,
        examples=stats.examples("solved") or stats.examples("failed"),
    )
