import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from treadle import vision

SHAPES = [(28, 28, 1), (1, 5, 3), (97, 64, 3)]


def output_shape(build, shape):
    return jax.eval_shape(lambda: build(nnx.Rngs(0))(jnp.zeros((2, *shape)))).shape


def parameter_count(build):
    params = nnx.state(nnx.eval_shape(lambda: build(nnx.Rngs(0))), nnx.Param)
    return sum(leaf.size for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("model", [vision.MLP, vision.CNN, vision.SqueezeNet])
def test_classifiers_take_any_image_size(model, shape):
    assert output_shape(lambda rngs: model(shape, 5, rngs=rngs), shape) == (2, 5)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_autoencoder_returns_the_shape_it_was_given(shape):
    assert output_shape(lambda rngs: vision.Autoencoder(shape, rngs=rngs), shape) == (2, *shape)


def test_resnet18_has_its_published_size():
    assert parameter_count(lambda rngs: vision.ResNet18(1000, rngs=rngs)) == 11_689_512
