"""The records, protocols and errors that every other package shares.

Start with `episode` (trajectories, groups and advantages), `env` and `task`.
"""
