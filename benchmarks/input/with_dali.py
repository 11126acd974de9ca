"""NVIDIA DALI on the CPU. It decodes only the crop; its decoded-image cache needs a GPU."""

import numpy as np
from nvidia import dali
from nvidia.dali import fn, types
from nvidia.dali import tfrecord as features

from benchmarks.input.workloads import CORES, WORKLOADS

VERSION = dali.__version__
THREADS = [{"threads": CORES}, {"threads": 2 * CORES}]
SETTINGS = {
    "jpeg": THREADS,
    "tfrecord": [{"threads": CORES, "flip": flip} for flip in ("flip", "crop_mirror_normalize")],
    "arrays": [{"threads": 1}, {"threads": CORES}],
    "lmdb": [{"threads": 1}, {"threads": CORES}],
}


def batches(name, setting, graph):
    size = WORKLOADS[name].batch_size
    pipeline = dali.pipeline_def(graph)(
        batch_size=size, num_threads=setting["threads"], device_id=None
    )
    while True:
        yield tuple(output.as_array() for output in pipeline.run())


def jpeg(folder, setting):
    def graph():
        files, labels = fn.readers.file(file_root=str(folder / "jpeg"), random_shuffle=True)
        images = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0])
        # A negative size is a flip, at no extra cost.
        width = 224.0 - 448.0 * fn.random.coin_flip()
        return fn.resize(images, resize_x=width, resize_y=224.0), labels

    return batches("jpeg", setting, graph)


def tfrecord(folder, setting):
    def graph():
        example = fn.readers.tfrecord(
            path=sorted(map(str, (folder / "tfrecord").iterdir())),
            index_path=sorted(map(str, (folder / "dali-index").iterdir())),
            features={
                "image": features.FixedLenFeature((), features.string, ""),
                "class": features.FixedLenFeature([1], features.int64, -1),
            },
            random_shuffle=True,
        )
        images, flip = fn.decoders.image(example["image"]), fn.random.coin_flip()
        if setting["flip"] == "flip":
            return fn.flip(images, horizontal=flip), example["class"]
        mirrored = fn.crop_mirror_normalize(
            images, mirror=flip, dtype=types.UINT8, output_layout="HWC"
        )
        return mirrored, example["class"]

    return batches("tfrecord", setting, graph)


def arrays(folder, setting):
    stored, size = dict(np.load(folder / "arrays.npz")), WORKLOADS["arrays"].batch_size

    def gather():
        while True:
            order = np.random.default_rng().permutation(len(stored["label"]))
            for ids in order[: len(order) // size * size].reshape(-1, size):
                yield stored["image"].take(ids, 0), stored["label"].take(ids)

    return batches("arrays", setting, lambda: tuple(fn.external_source(gather(), num_outputs=2)))


def lmdb(folder, setting):
    def graph():
        pngs, labels = fn.readers.caffe2(path=str(folder / "lmdb"), random_shuffle=True)
        return fn.decoders.image(pngs, output_type=types.GRAY), labels

    return batches("lmdb", setting, graph)
