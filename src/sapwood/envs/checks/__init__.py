"""What can be learnt about an environment without a model."""

from sapwood.envs.checks.report import CheckReport, check_envs

__all__ = ["CheckReport", "check_envs"]
