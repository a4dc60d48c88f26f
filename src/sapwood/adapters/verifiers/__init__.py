from sapwood.adapters.verifiers.env import Verifiers

__all__ = ["Verifiers"]
