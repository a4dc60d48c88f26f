from sapwood.envs.builtin.payments.tools import Payments

__all__ = ["Payments"]
