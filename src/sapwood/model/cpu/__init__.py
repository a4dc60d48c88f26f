"""The same arithmetic in float32, arranged for a CPU. Only our own instance of a model is changed."""
