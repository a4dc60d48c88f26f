"""Train LLM agents with reinforcement learning.

This module holds what an environment's author needs, with `sapwood.verifiers` and `sapwood.sandbox`.
Training, evaluating and checking are in `sapwood.train`.
"""

from sapwood.chat.models import ChatModel
from sapwood.core.env import Action, Env, Step, Tool, ToolCall
from sapwood.core.episode import Credited, Episode, Group, Score, Turn
from sapwood.core.errors import InputError, RunError, SapwoodError
from sapwood.core.message import Message
from sapwood.core.task import Column, Task
from sapwood.envs.tools import ToolEnv, tool

__all__ = [
    "Action",
    "ChatModel",
    "Column",
    "Credited",
    "Env",
    "Episode",
    "Group",
    "InputError",
    "Message",
    "RunError",
    "SapwoodError",
    "Score",
    "Step",
    "Task",
    "Tool",
    "ToolCall",
    "ToolEnv",
    "Turn",
    "tool",
]
