"""Each family of models: on the token tree, and in its own format of conversation."""
