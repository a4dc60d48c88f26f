"""Train LLM agents with reinforcement learning.

This module holds what an environment's author needs. Training is `sapwood.train.train`.
"""

from sapwood.core.env import Action, Env, Step, Tool, ToolCall
from sapwood.core.episode import Score
from sapwood.core.errors import InputError, RunError, SapwoodError
from sapwood.core.task import Task

__all__ = [
    "Action",
    "Env",
    "InputError",
    "RunError",
    "SapwoodError",
    "Score",
    "Step",
    "Task",
    "Tool",
    "ToolCall",
]
