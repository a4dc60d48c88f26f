from sapwood.envs.builtin.mail.tools import Mail

__all__ = ["Mail"]
