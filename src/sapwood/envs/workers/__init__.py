"""Processes that run a user's environment or reward functions, apart from the training process."""
