"""Layers, which wrap a running environment. They see its calls and never its state.

`config.layers` has their settings. `stack` chooses the layers of an episode and builds a wrapper for each,
from `advice`, `rules`, `start` and `link`.
"""
