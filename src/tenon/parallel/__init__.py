"""Tensor parallelism: one model, split between processes that each run their share of every step."""

MOST_RANKS = 64
