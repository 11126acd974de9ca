"""The jobs that every library does. Each `with_*.py` has a function of the same name for each.

Such a function takes the data folder and one of its module's `SETTINGS`, and returns an endless
iterator of shuffled `(uint8 images, labels)` batches.
"""

import os
from typing import NamedTuple

CORES = len(os.sched_getaffinity(0))


class Workload(NamedTuple):
    batch_size: int
    image_shape: tuple[int, int, int]
    warm_up_batches: int
    #: Batches in each timed stretch. Without warm-up, the first includes building the pipeline.
    stretches: tuple[int, ...]


WORKLOADS = {
    "jpeg": Workload(32, (224, 224, 3), 6, (56, 62)),
    "tfrecord": Workload(32, (331, 331, 3), 6, (56,)),
    "arrays": Workload(512, (28, 28, 1), 117, (1170,)),
    "lmdb": Workload(200, (28, 28, 1), 0, (300, 1200)),
}
