"""The serving side of OpenAI's chat completions."""
