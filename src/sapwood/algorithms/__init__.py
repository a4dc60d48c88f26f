"""What a method is made of, and the pieces that many methods share. docs/own-method.md is the guide.

`method.py` binds a recipe's pieces into the `Method` that the training loop calls. The methods themselves are
in `sapwood.methods`, one module for each. The declarations below live in `config`, because a recipe cannot be
checked without them.
"""

from sapwood.algorithms.extras import Estimator, FrozenModel, Models
from sapwood.config.pieces import FileName, ModelName, Needs, Options, piece
from sapwood.config.presets import Preset

__all__ = [
    "Estimator",
    "FileName",
    "FrozenModel",
    "ModelName",
    "Models",
    "Needs",
    "Options",
    "Preset",
    "piece",
]
