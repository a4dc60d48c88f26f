"""Environments, samplers and learners as Ray actors."""
