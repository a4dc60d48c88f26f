"""Training an agent that runs elsewhere, through an OpenAI-compatible endpoint.

`app` has the routes. `episode_queue` follows each episode from its first request to its reward, `grouper`
puts the episodes into groups, and `rollouts` hands these to the training loop.
"""

from sapwood.serve.launch import serve

__all__ = ["serve"]
