"""The built-in world `booking`."""

from sapwood.tasks.booking.tools import Booking

__all__ = ["Booking"]
