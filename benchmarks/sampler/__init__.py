"""The sampler alone: how fast it decodes, and what a pass and a turn cost outside the model."""
