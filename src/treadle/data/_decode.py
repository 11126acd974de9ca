"""Encoded images to upright uint8 pixels. A damaged image raises; it never turns grey."""

import io
import re
import struct
import zlib
from collections.abc import Callable

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from treadle.data._records import Damaged
from treadle.data._tree import Array

#: Just below the size at which Pillow starts to warn of a decompression bomb.
MAX_PIXELS = 89_000_000

_JPEG = b"\xff\xd8\xff"
_PNG = b"\x89PNG\r\n\x1a\n"
_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*"
    rb"|....ftypavi[fs]|P[1-6]\s+(#|\d+\s+\d)",
    re.DOTALL,
)
# Pillow knows more formats, some of which it hands to outside programs.
_PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
# What libjpeg-turbo says of JPEGs that are unusual, but whose pixels are whole.
_HARMLESS = re.compile(
    r"subsampling|Invalid SOS|JFIF revision|Adobe color|extraneous bytes before marker 0x(?!d\d)"
)
_UPRIGHT: dict[object, Callable[[Array], Array]] = {
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels.swapaxes(0, 1)[:, ::-1],
    7: lambda pixels: pixels.swapaxes(0, 1)[::-1, ::-1],
    8: lambda pixels: pixels.swapaxes(0, 1)[::-1],
}


def looks_like_image(head: object) -> bool:
    return isinstance(head, bytes) and _SIGNATURES.match(head) is not None


def is_grey(image: bytes | Array) -> bool:
    """Whether an image is stored without colour, by its header. A damaged one has none."""
    if isinstance(image, np.ndarray):
        return image.ndim == 2 or image.shape[2] < 3
    if image.startswith(_PNG) and image[25:26] != b"\3":
        return image[25:26] not in (b"\2", b"\6")
    try:
        with _open(image) as opened:
            return opened.mode in _GREY_MODES
    except Exception:
        return True


def decode(image: bytes | Array, channels: int, exif: bool = True) -> Array:
    """Returns height x width x `channels` pixels, whatever the encoding or the file's name."""
    if isinstance(image, np.ndarray):
        return with_channels(image if image.ndim == 3 else image[..., None], channels)
    try:
        if image.startswith(_JPEG):
            pixels, orientation = _jpeg(image, channels)
        elif image.startswith(_PNG):
            pixels, orientation = _png(image, channels)
        else:
            pixels, orientation = _pillow(image, channels)
    except (Damaged, MemoryError):
        raise
    except UnidentifiedImageError:
        found = f"starts with {image[:12]!r}" if image else "is empty"
        raise Damaged(f"it {found}: not a readable {', '.join(_PILLOW_FORMATS)} image") from None
    except Exception as error:  # Pillow's plugins raise almost anything on bad bytes.
        raise Damaged(f"the image does not decode ({error})") from None
    if exif and orientation in _UPRIGHT:
        return np.ascontiguousarray(_UPRIGHT[orientation](pixels))
    return pixels


def with_channels(pixels: Array, channels: int) -> Array:
    """Converts grey or RGB pixels, with or without alpha, along the last axis."""
    if pixels.shape[-1] in (2, 4):
        # Over white, as viewers show it: the colour under a transparent pixel is arbitrary.
        alpha = pixels[..., -1:].astype(np.uint16)
        pixels = ((pixels[..., :-1] * alpha + 255 * (255 - alpha) + 127) // 255).astype(np.uint8)
    if pixels.shape[-1] == channels:
        return pixels
    if channels == 3:
        return pixels.repeat(3, axis=-1)
    luma = Image.fromarray(pixels.reshape(-1, pixels.shape[-2], 3)).convert("L")
    return np.array(luma).reshape(*pixels.shape[:-1], 1)


def require_pixel_count(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise Damaged(f"it claims {width}x{height} pixels, and the limit is {MAX_PIXELS:,}")


def _jpeg(data: bytes, channels: int) -> tuple[Array, object]:
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        require_pixel_count(height, width)
        if colours in ("CMYK", "YCCK"):
            # Only simplejpeg notices damage, and only Pillow knows Adobe's inverted inks.
            simplejpeg.decode_jpeg(data, "CMYK")
            return _pillow(data, channels)
        pixels = simplejpeg.decode_jpeg(data, "RGB" if channels == 3 else "GRAY")
    except (ValueError, KeyError) as error:
        # simplejpeg has no name for some rare chroma layouts, hence the KeyError.
        if isinstance(error, KeyError) or _HARMLESS.search(str(error)):
            return _pillow(data, channels)
        raise
    return pixels, _jpeg_orientation(data)


def _jpeg_orientation(data: bytes) -> object:
    at = 2
    while data[at] == 0xFF and data[at + 1] != 0xDA:
        if data[at + 1] == 0xFF:
            at += 1
            continue
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1] == 0xE1 and data.startswith(b"Exif\0\0", at + 4):
            tags = Image.Exif()
            try:
                tags.load(data[at + 4 : end])
                return tags.get(ExifTags.Base.Orientation)
            except (SyntaxError, ValueError, struct.error):
                return None
        at = end
    return None


def _png(data: bytes, channels: int) -> tuple[Array, object]:
    # Pillow does not check the CRCs of pixel chunks, so a flipped bit could pass as pixels.
    at, kind, plain, compressed = 8, b"", True, []
    while kind != b"IEND":
        end = at + 8 + int.from_bytes(data[at : at + 4])
        if end + 4 > len(data):
            raise Damaged("the PNG is cut short")
        kind = data[at + 4 : at + 8]
        if zlib.crc32(data[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise Damaged(f"the PNG's chunk at byte {at} fails its checksum")
        if kind == b"IDAT":
            compressed.append(data[at + 8 : end])
        elif kind in (b"tRNS", b"eXIf"):
            plain = False
        at = end + 4
    width, height, bits, colours, _, _, interlaced = struct.unpack_from(">IIBBBBB", data, 16)
    require_pixel_count(height, width)
    if not plain or bits != 8 or colours not in (0, 2) or interlaced or not width * height:
        return _pillow(data, channels)
    # For a small image, Image.open would cost more than the decoding does.
    mode = "RGB" if colours else "L"
    image = Image.frombytes(mode, (width, height), b"".join(compressed), "zip", mode)
    pixels = np.frombuffer(bytearray(image.tobytes()), np.uint8).reshape(height, width, -1)
    return with_channels(pixels, channels), None


def _open(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[f for f in _PILLOW_FORMATS if f in Image.OPEN])


def _pillow(data: bytes, channels: int) -> tuple[Array, object]:
    with _open(data) as image:
        require_pixel_count(image.height, image.width)
        image.load()
        if image.mode == "F" or image.mode.startswith("I"):
            deep = np.asarray(image)
            if image.mode == "F" or deep.min() < 0 or deep.max() > 0xFFFF:
                raise Damaged("it has 32-bit pixels, and only 1 to 16 bits can be scaled to 8")
            pixels = (deep >> 8).astype(np.uint8)
        elif image.has_transparency_data:
            pixels = np.array(image.convert("RGBA"))
        else:
            pixels = np.array(image.convert("L" if image.mode in _GREY_MODES else "RGB"))
        return decode(pixels, channels), image.getexif().get(ExifTags.Base.Orientation)
