"""Whole steps of Sapwood and of TRL, timed in one run."""
