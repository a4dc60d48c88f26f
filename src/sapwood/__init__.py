"""Train LLM agents with reinforcement learning.

This module holds what an environment's author needs, with `sapwood.verifiers` and `sapwood.sandbox`.
Training, evaluating and checking are in `sapwood.train`.
"""

from sapwood.chat.models import ChatModel
from sapwood.core.env import Action, Env, Step, Tool, ToolCall
from sapwood.core.episode import Credited, Episode, Group, Score, Turn
from sapwood.core.errors import InputError, RunError, SapwoodError
from sapwood.core.image import Image
from sapwood.core.message import Message
from sapwood.core.task import Column, Task
from sapwood.core.threads import shorten_spinning
from sapwood.envs.teams import Ask, Role, Script, Team
from sapwood.envs.tools import ToolEnv, tool
from sapwood.worlds.definitions import Claim, Template
from sapwood.worlds.world import World

__all__ = [
    "Action",
    "Ask",
    "ChatModel",
    "Claim",
    "Column",
    "Credited",
    "Env",
    "Episode",
    "Group",
    "Image",
    "InputError",
    "Message",
    "Role",
    "RunError",
    "SapwoodError",
    "Score",
    "Script",
    "Step",
    "Task",
    "Team",
    "Template",
    "Tool",
    "ToolCall",
    "ToolEnv",
    "Turn",
    "World",
    "tool",
]

shorten_spinning()
