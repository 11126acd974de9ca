"""Grain, with OpenCV to decode and to resize without antialiasing."""

import functools
import math
from importlib import metadata

import cv2
import grain
import numpy as np

from benchmarks.input import by_hand
from benchmarks.input.workloads import CORES, WORKLOADS

cv2.setNumThreads(0)

VERSION = metadata.version("grain")
THREADS = [{"threads": CORES}, {"threads": 2 * CORES}]
LIGHT = [{"threads": 0}, {"threads": CORES}]
SETTINGS = {"jpeg": THREADS, "tfrecord": THREADS, "arrays": LIGHT, "lmdb": LIGHT[:1]}


def prefetched(batched, setting):
    threads = setting["threads"]
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    return iter(batched.to_iter_dataset(options))


def batches(name, setting, count, load):
    examples = grain.MapDataset.range(count).seed(0).shuffle().repeat().random_map(load)
    return prefetched(examples.batch(WORKLOADS[name].batch_size), setting)


def decode(content, mode=cv2.IMREAD_COLOR_RGB):
    return cv2.imdecode(np.frombuffer(content, np.uint8), mode)


def flip(image, rng):
    return cv2.flip(image, 1) if rng.random() < 0.5 else image


def crop(image, rng):
    rows, columns = image.shape[:2]
    for _ in range(10):
        area, ratio = rows * columns * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if height <= rows and width <= columns:
            top, left = rng.integers(rows - height + 1), rng.integers(columns - width + 1)
            return image[top : top + height, left : left + width]
    return image


def jpeg(folder, setting):
    files, labels = by_hand.photo_files(folder / "jpeg")

    def load(index, rng):
        image = decode(np.fromfile(files[index], np.uint8))
        return flip(cv2.resize(crop(image, rng), (224, 224)), rng), labels[index]

    return batches("jpeg", setting, len(files), load)


def tfrecord(folder, setting):
    records = by_hand.TFRecords(folder / "tfrecord")

    def load(index, rng):
        content, label = records[index]
        return flip(decode(content), rng), label

    return batches("tfrecord", setting, len(records), load)


def whole_batches(name, setting, count, load):
    """Grain's cost is per element, so for light work each element is a batch."""
    size = WORKLOADS[name].batch_size
    order = functools.lru_cache(2)(lambda epoch: np.random.default_rng(epoch).permutation(count))

    def batch(step):
        epoch, position = divmod(step, count // size)
        return load(order(epoch)[position * size : (position + 1) * size])

    return prefetched(grain.MapDataset.range(10**9).map(batch), setting)


def arrays(folder, setting):
    stored = np.load(folder / "arrays.npz")
    images, labels = stored["image"], stored["label"]
    return whole_batches("arrays", setting, len(labels), lambda ids: (images[ids], labels[ids]))


def lmdb(folder, setting):
    records = by_hand.lmdb_records(folder / "lmdb")
    labels = np.array([label for _, label in records])
    image = functools.cache(lambda i: decode(records[i][0], cv2.IMREAD_GRAYSCALE)[..., None])

    def load(ids):
        return np.array([image(index) for index in ids.tolist()]), labels[ids]

    return whole_batches("lmdb", setting, len(records), load)
