"""Environments of other standards, behind the interface of `Env`."""
