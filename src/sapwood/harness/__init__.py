"""Playing one episode: the prompt, the tool format, the limits, and the calls of the model."""
