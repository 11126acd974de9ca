import jax
import numpy as np
import pytest

from tests.vision.weights import MEAN, STD, timm_tensors, write_timm_folder
from treadle import TreadleError, vision

# What timm 1.0.32's resnet18 gives for the weights of `timm_tensors` and the images below.
TIMM_LOGITS = [[0.9491, -2.41326, -0.13827, -2.41731], [1.35889, -1.6803, -0.08925, -2.55456]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_timm_folder(tmp_path_factory.mktemp("weights"))


def test_logits_equal_timms(folder):
    images = np.random.RandomState(1).uniform(-2, 2, (2, 40, 33, 3)).astype(np.float32)
    loaded = vision.pretrained_resnet18(folder)
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(lambda model: model(images))(loaded.model)
    np.testing.assert_allclose(logits, TIMM_LOGITS, atol=1e-4)
    assert (list(loaded.mean), list(loaded.std)) == (MEAN, STD)


def test_a_name_is_fetched_from_the_hub_and_gets_a_new_head(folder, monkeypatch):
    served = {"someone/resnet": folder}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name: served[repo] / name)
    model = vision.pretrained_resnet18("someone/resnet", classes=7).model
    np.testing.assert_array_equal(model.fc.kernel[...], np.zeros((512, 7)))
    with pytest.raises(TreadleError, match="Could not download someone/else"):
        vision.pretrained_resnet18("someone/else")


def test_another_architecture_is_refused(tmp_path):
    tensors = timm_tensors()
    tensors["layer1.0.conv1.weight"] = np.zeros((64, 64, 1, 1), np.float32)
    with pytest.raises(TreadleError, match=r"layer1.0.conv1.weight with shape \(3, 3, 64, 64\)"):
        vision.pretrained_resnet18(write_timm_folder(tmp_path, tensors))


def test_a_deeper_resnet_is_not_silently_cut_short(tmp_path):
    tensors = timm_tensors()
    tensors["layer1.2.conv1.weight"] = tensors["layer1.1.conv1.weight"].copy()
    with pytest.raises(TreadleError, match=r"also holds layer1\.2\.conv1\.weight"):
        vision.pretrained_resnet18(write_timm_folder(tmp_path, tensors))


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(TreadleError, match="There are no weights at"):
        vision.pretrained_resnet18(tmp_path / "absent")
    with pytest.raises(TreadleError, match=r"config\.json"):
        vision.pretrained_resnet18(tmp_path)
    weights = write_timm_folder(tmp_path, {"a": np.zeros(99)}) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(TreadleError, match="as safetensors"):
        vision.pretrained_resnet18(tmp_path)
