"""Reading data and making batches of it. Nothing here imports JAX."""

from treadle.data._load import images, load, splits
from treadle.data._loader import Loader
from treadle.data._source import Source, labels, split, subset
from treadle.data._transforms import (
    CenterCrop,
    Map,
    RandomFlip,
    RandomMap,
    RandomResizedCrop,
    Resize,
)

__all__ = [
    "CenterCrop",
    "Loader",
    "Map",
    "RandomFlip",
    "RandomMap",
    "RandomResizedCrop",
    "Resize",
    "Source",
    "images",
    "labels",
    "load",
    "split",
    "splits",
    "subset",
]
