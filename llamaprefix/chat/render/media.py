"""Images in a chat: their place in its text, and their pixels from a data URL."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llamaprefix.chat.render import pacing
from llamaprefix.chat.render.trimming import Messages
from llamaprefix.errors import ArgumentError

if TYPE_CHECKING:
    from PIL import Image

MOST_IMAGES, MOST_BYTES, MOST_PIXELS = 32, 32 * 2**20, 64 * 10**6  # of one chat
_MOST_ASPECT = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
PLACE = re.compile(r"<image [0-9a-f]{32}>")
_DATA_URL = re.compile(r"data:[\w.+/;=-]{0,128};base64,", re.IGNORECASE)


def place_of(url: str) -> str:
    """What stands for an image in a message's text, while the template renders it."""
    return f"<image {hashlib.sha256(url.encode(errors='replace')).hexdigest()[:32]}>"


def with_markers(prompt: str, chat: Messages, marker: str) -> tuple[str, list[str]]:
    """The prompt with `marker` at each place of the chat's images, and those images' URLs."""
    known = {place: url for message in chat for place, url in message.get("images", {}).items()}
    urls = [known[place] for place in PLACE.findall(prompt) if place in known]
    return PLACE.sub(lambda found: marker if found[0] in known else found[0], prompt), urls


def without_images(chat: Messages) -> Messages:
    """For where there is no projector. Each image then counts as the text that stands for it."""
    return [{name: value for name, value in each.items() if name != "images"} for each in chat]


@contextlib.contextmanager
def decoded(urls: Sequence[str]) -> Iterator[list[NDArray[np.uint8]]]:
    """RGB rows, upright, for the length of the block. Nothing is fetched.

    The limits hold before anything is decoded, and only one chat at a time has its pixels.
    """
    if len(urls) > MOST_IMAGES or sum(map(len, urls)) > MOST_BYTES:
        raise _bad(f"a chat may have {MOST_IMAGES} images, and {MOST_BYTES:,} bytes of them")
    if not all(map(_DATA_URL.match, urls)):
        raise _bad("an image must be a data URL in base64, since nothing is fetched")
    pixels: list[NDArray[np.uint8]] = []
    with pacing.heavy(pacing.IMAGES):
        try:
            with _blaming_the_image():
                _check_sizes(list(map(_size, urls)))
                pixels += map(_pixels, urls)
            yield pixels
        finally:
            pixels.clear()  # an exception's traceback would keep them


def _open(url: str) -> Image.Image:
    """Even this can take much memory, since it inflates a PNG's texts."""
    from PIL import Image

    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=_FORMATS)


def _size(url: str) -> tuple[int, int]:
    with _open(url) as image:
        return image.size


def _check_sizes(sizes: list[tuple[int, int]]) -> None:
    if sum(width * height for width, height in sizes) > MOST_PIXELS:
        raise ValueError(f"a chat's images may have {MOST_PIXELS:,} pixels in all")
    if any(max(size) > _MOST_ASPECT * min(size) for size in sizes):
        raise ValueError(f"it may be at most {_MOST_ASPECT} times as long as it is wide")


def _pixels(url: str) -> NDArray[np.uint8]:
    from PIL import ImageOps

    with _open(url) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


@contextlib.contextmanager
def _blaming_the_image() -> Iterator[None]:
    from PIL import UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError as error:
        raise _bad(f"an image must be one of {', '.join(_FORMATS)}") from error
    except Exception as error:  # Pillow raises many kinds for a damaged file
        raise _bad(f"an image can't be used: {error}") from error


def _bad(problem: str) -> ArgumentError:
    return ArgumentError("messages", problem)
