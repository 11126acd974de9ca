"""A transpose in two passes is the transpose."""

import itertools

import jax
import numpy as np
import pytest
from jax import lax

from tests.rewrites.compare import assert_same, integers
from treadle.rewrites import _transposes

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(autouse=True)
def small_arrays_count(monkeypatch):
    monkeypatch.setattr(_transposes, "MIN_SIZE", 1)


@pytest.mark.parametrize("shape", [(8, 16, 3, 2), (4, 2, 3, 8)])
def test_every_order_of_the_axes(shape):
    x, orders = np.arange(np.prod(shape)).reshape(shape), list(itertools.permutations(range(4)))
    results = jax.jit(lambda x: [_transposes.transposed(x, order) for order in orders])(x)
    for order, result in zip(orders, results, strict=True):
        np.testing.assert_array_equal(result, x.transpose(order))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_kernel_that_is_stored_as_in_pytorch(stride):
    def convolve(x, kernel):
        numbers = ("NHWC", "OIHW", "NHWC")
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, numbers)

    assert_same(convolve, integers((2, 6, 6, 8)), integers((16, 8, 3, 3), 1))
