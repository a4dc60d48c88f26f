"""The built-in world `payments`."""

from sapwood.tasks.payments.tools import Payments

__all__ = ["Payments"]
