"""Treadle, with its default settings."""

from importlib import metadata

from benchmarks.input.workloads import WORKLOADS
from treadle import data

VERSION = metadata.version("treadle")
SETTINGS = {name: [{}] for name in WORKLOADS}


def batches(name, path, **options):
    size = WORKLOADS[name].batch_size
    loader = data.Loader(data.load(path), size, shuffle=True, remainder="drop", **options)
    return ((batch["image"], batch["label"]) for batch in loader.batches(epochs=None))


def jpeg(folder, setting):
    transforms = [data.RandomResizedCrop(224), data.RandomFlip()]
    return batches("jpeg", folder / "jpeg", transforms=transforms)


def tfrecord(folder, setting):
    return batches("tfrecord", folder / "tfrecord", transforms=[data.RandomFlip()])


def arrays(folder, setting):
    return batches("arrays", folder / "arrays.npz")


def lmdb(folder, setting):
    return batches("lmdb", folder / "lmdb", cache_bytes=2**30)
