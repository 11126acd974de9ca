"""Rewrites of traced functions: autocast, and faster forms of what a back end runs badly."""

from treadle.rewrites._autocast import autocast
from treadle.rewrites._backends import (
    before_update,
    compiler_options,
    fusable,
    rewrite_after_grad,
    rewrite_before_grad,
)
from treadle.rewrites._embeddings import lower_embeddings
from treadle.rewrites._factored import Factored
from treadle.rewrites._fusion import on_one_cpu
from treadle.rewrites._interpreter import Traced, equations, opened
from treadle.rewrites._masking import Unmaskable, without_padding
from treadle.rewrites._remat import rematerialize
from treadle.rewrites._rows import keeping_rows_split
from treadle.rewrites._selection import select_early
from treadle.rewrites._view import WeightView
from treadle.rewrites._view_interpreter import call_with_views

__all__ = [
    "Factored",
    "Traced",
    "Unmaskable",
    "WeightView",
    "autocast",
    "before_update",
    "call_with_views",
    "compiler_options",
    "equations",
    "fusable",
    "keeping_rows_split",
    "lower_embeddings",
    "on_one_cpu",
    "opened",
    "rematerialize",
    "rewrite_after_grad",
    "rewrite_before_grad",
    "select_early",
    "without_padding",
]
