"""Which rules and options each back end gets."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import primitives

from treadle.step._rewrites._convolution import channels_last
from treadle.step._rewrites._interpreter import P, T, Traced, equations, rewrite


def faster(fn: Callable[P, T], platform: str) -> Callable[P, T]:
    """`fn` with cheaper equivalents of what `platform` runs badly. Apply before differentiating."""
    if platform != "cpu":
        return fn
    return rewrite(fn, {primitives.conv_general_dilated_p: channels_last})


def loop_safe(fn: Callable[P, T], platform: str) -> Callable[P, T]:
    """`fn`, already differentiated, with convolutions that stay fast inside a loop."""
    if platform != "cpu":
        return fn
    return rewrite(fn, {primitives.conv_general_dilated_p: channels_last})


def fusable(traced: Traced, platform: str) -> bool:
    """Whether a traced step keeps its speed and its bits as the body of a loop."""
    return not any(e.primitive is primitives.conv_general_dilated_p for e in equations(traced))


def compiler_options(platform: str) -> dict[str, Any]:
    """XLA options for compiling a step."""
    return {}
