"""One module for each published method, with its pieces, their options and state, and its preset.

Every module here is imported when a recipe first loads, so a new one needs no entry anywhere else. None may
import torch at its top, or another method. docs/methods.md has the formulas, and where they depart from
the papers.
"""
