"""Recurrent layers on the token tree: short convolutions, and linear attention by the gated delta rule.

Such a layer hands a state from each token to the next. On the tree, a node hands it to each of its children.
"""
