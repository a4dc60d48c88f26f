"""What can be learnt about an environment without a model."""
