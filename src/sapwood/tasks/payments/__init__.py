from sapwood.tasks.payments.tools import Payments

__all__ = ["Payments"]
