"""The first half of a round: findings, proposals, admission and screening."""
