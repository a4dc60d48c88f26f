from sapwood.adapters.bfcl.env import Bfcl

__all__ = ["Bfcl"]
