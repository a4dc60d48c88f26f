from sapwood.envs.builtin.booking.tools import Booking

__all__ = ["Booking"]
