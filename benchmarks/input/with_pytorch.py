"""PyTorch's DataLoader, with torchvision's decoders and uint8 transforms."""

import functools
import itertools
import warnings

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision import io
from torchvision.transforms import v2

from benchmarks.input import by_hand
from benchmarks.input.workloads import CORES, WORKLOADS

warnings.simplefilter("ignore")
torch.set_num_threads(1)

VERSION = torch.__version__
WORKERS = [{"workers": CORES}, {"workers": CORES + 1}]
# Worker processes would each have to fill a cache of their own, or copy every batch.
SETTINGS = {
    "jpeg": WORKERS,
    "tfrecord": WORKERS,
    "arrays": [{"workers": 0}],
    "lmdb": [{"workers": 0}],
}


class Mapped:
    def __init__(self, fn):
        self.fn = fn

    def __getitem__(self, index):
        return self.fn(index)


def orders(count):
    return (torch.randperm(count) for _ in itertools.count())


def batches(name, setting, count, load):
    ids = (index for order in orders(count) for index in order.tolist())
    size = WORKLOADS[name].batch_size
    return iter(DataLoader(Mapped(load), size, sampler=ids, num_workers=setting["workers"]))


def tensor(content):
    return torch.frombuffer(content, dtype=torch.uint8)


def jpeg(folder, setting):
    files, labels = by_hand.photo_files(folder / "jpeg")
    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])

    def load(index):
        return transform(io.decode_jpeg(io.read_file(files[index]), "RGB")), labels[index]

    return batches("jpeg", setting, len(files), load)


def tfrecord(folder, setting):
    records, flip = by_hand.TFRecords(folder / "tfrecord"), v2.RandomHorizontalFlip()

    def load(index):
        content, label = records[index]
        return flip(io.decode_jpeg(tensor(content), "RGB")), label

    return batches("tfrecord", setting, len(records), load)


def arrays(folder, setting):
    stored, size = np.load(folder / "arrays.npz"), WORKLOADS["arrays"].batch_size
    images, labels = torch.from_numpy(stored["image"]), torch.from_numpy(stored["label"])
    whole = len(labels) // size * size
    ids = (batch for order in orders(len(labels)) for batch in order[:whole].split(size))
    gather = Mapped(lambda ids: (images.index_select(0, ids), labels.index_select(0, ids)))
    return iter(DataLoader(gather, None, sampler=ids))


def lmdb(folder, setting):
    records = by_hand.lmdb_records(folder / "lmdb")

    @functools.cache
    def load(index):
        return io.decode_png(tensor(records[index][0])), records[index][1]

    return batches("lmdb", setting, len(records), load)
