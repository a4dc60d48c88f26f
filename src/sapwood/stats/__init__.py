"""Confidence intervals, pass@k, trends in noisy curves, and the paired test that accepts a change."""
