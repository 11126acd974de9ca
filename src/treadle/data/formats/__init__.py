"""A module per format. Each `find` maps the splits that some files hold to their `Records`."""

from treadle.data.formats._detect import find_images, find_splits

__all__ = ["find_images", "find_splits"]
