"""Makes a ResNet-18 checkpoint in timm's layout, with seeded weights."""

import json

import numpy as np
from safetensors.numpy import save_file

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]


def timm_tensors(classes=4):
    rng = np.random.RandomState(0)  # Unlike a Generator's, its stream is fixed for good.
    tensors = {}

    def add(conv, norm, inputs, outputs, size):
        shape = (outputs, inputs, size, size)
        tensors[f"{conv}.weight"] = rng.uniform(-1, 1, shape) * (4 / inputs) ** 0.5 / size
        for name, centre in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            tensors[f"{norm}.{name}"] = centre + rng.uniform(-0.2, 0.2, outputs)

    add("conv1", "bn1", 3, 64, 7)
    for layer, (a, b) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        for block, inputs in [(f"layer{layer}.0", a), (f"layer{layer}.1", b)]:
            add(f"{block}.conv1", f"{block}.bn1", inputs, b, 3)
            add(f"{block}.conv2", f"{block}.bn2", b, b, 3)
            if inputs != b:
                add(f"{block}.downsample.0", f"{block}.downsample.1", a, b, 1)
    tensors["fc.weight"] = rng.uniform(-0.05, 0.05, (classes, 512))
    tensors["fc.bias"] = rng.uniform(-1, 1, classes)
    return {name: value.astype(np.float32) for name, value in tensors.items()}


def write_timm_folder(folder, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(timm_tensors() if tensors is None else tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": MEAN, "std": STD}}))
    return folder
