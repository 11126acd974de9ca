"""tf.data. It decodes only the crop and does not antialias: its fastest way."""

import numpy as np
import tensorflow as tf

from benchmarks.input import by_hand
from benchmarks.input.workloads import CORES, WORKLOADS

VERSION = tf.__version__
PARALLEL = [{"calls": CORES}, {"calls": tf.data.AUTOTUNE}]
SETTINGS = {"jpeg": PARALLEL, "tfrecord": PARALLEL, "arrays": PARALLEL, "lmdb": PARALLEL}


def batches(name, examples):
    batched = examples.batch(WORKLOADS[name].batch_size, drop_remainder=True)
    return iter(batched.prefetch(2))


def jpeg(folder, setting):
    def load(file, label):
        content = tf.io.read_file(file)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(content),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(content, tf.concat([corner[:2], size[:2]], 0), 3)
        image = tf.cast(
            tf.image.resize(image, (224, 224), antialias=setting.get("antialias", False)), tf.uint8
        )
        return tf.image.random_flip_left_right(image), label

    files = tf.data.Dataset.from_tensor_slices(by_hand.photo_files(folder / "jpeg"))
    shuffled = files.shuffle(len(files)).repeat()
    return batches("jpeg", shuffled.map(load, setting["calls"], deterministic=False))


def tfrecord(folder, setting):
    features = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "class": tf.io.FixedLenFeature([], tf.int64),
    }

    def load(record):
        example = tf.io.parse_single_example(record, features)
        image = tf.io.decode_jpeg(example["image"], 3)
        return tf.image.random_flip_left_right(image), example["class"]

    records = tf.data.TFRecordDataset(sorted(map(str, (folder / "tfrecord").iterdir())))
    shuffled = records.repeat().shuffle(2000)
    return batches("tfrecord", shuffled.map(load, setting["calls"], deterministic=False))


def arrays(folder, setting):
    stored = np.load(folder / "arrays.npz")
    images, labels = tf.constant(stored["image"]), tf.constant(stored["label"])
    size = WORKLOADS["arrays"].batch_size

    def epoch(_):
        order = tf.random.shuffle(tf.range(len(labels)))[: len(labels) // size * size]
        return tf.data.Dataset.from_tensor_slices(tf.reshape(order, (-1, size)))

    def gather(ids):
        return tf.gather(images, ids), tf.gather(labels, ids)

    return iter(tf.data.Dataset.counter().flat_map(epoch).map(gather, setting["calls"]).prefetch(2))


def lmdb(folder, setting):
    """TensorFlow has no LMDB reader, so the encoded records are read into memory first."""
    pngs, labels = zip(*by_hand.lmdb_records(folder / "lmdb"), strict=True)
    stored = tf.data.Dataset.from_tensor_slices(
        (tf.constant(np.array(pngs, object)), np.array(labels))
    )
    decoded = stored.map(lambda png, label: (tf.io.decode_png(png, 1), label), setting["calls"])
    return batches("lmdb", decoded.cache().shuffle(len(labels)).repeat())
