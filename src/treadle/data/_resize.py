"""Antialiased bilinear resizing."""

import numpy as np
from PIL import Image

from treadle._errors import TreadleError
from treadle.data._decode import MAX_PIXELS
from treadle.data._tree import Array


def resize(image: Array, height: int, width: int) -> Array:
    if image.shape[:2] == (height, width):
        return image
    if image.dtype != np.uint8 or image.shape[2:] not in ((), (1,), (3,)):
        raise TreadleError(
            f"Resizing needs uint8 pixels with 1 or 3 channels last, got {image.dtype} of shape "
            f"{image.shape}. Resize first, and scale to floats in the loss."
        )
    if height * width > MAX_PIXELS:
        raise TreadleError(
            f"Resizing to {width}x{height} passes the limit of {MAX_PIXELS:,} pixels."
        )
    plain = image[..., 0] if image.shape[2:] == (1,) else image
    resized = Image.fromarray(plain).resize((width, height), Image.Resampling.BILINEAR)
    return np.array(resized).reshape(height, width, *image.shape[2:])
