"""Images in a chat: their place in its text, and their pixels from a data URL."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaprefix.chat.render import pacing
from llamaprefix.chat.render.trimming import Messages

MOST_IMAGES, MOST_BYTES, MOST_PIXELS = 128, 32 * 2**20, 64 * 10**6  # of one chat
_MOST_ASPECT = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
PLACE = re.compile(r"<image [0-9a-f]{32}>")
_DATA_URL = re.compile(r"data:[\w.+/;=-]{0,128};base64,", re.IGNORECASE)


Pixels = NDArray[np.uint8]


class Unusable(NamedTuple):
    why: str


def place_of(url: str) -> str:
    """What stands for an image in a message's text, while the template renders it."""
    return f"<image {hashlib.sha256(url.encode(errors='replace')).hexdigest()[:32]}>"


def urls_in(prompt: str, chat: Messages) -> list[str]:
    """Of the chat's images, in the order of their places in the prompt."""
    known = _urls_by_place(chat)
    return [known[place] for place in PLACE.findall(prompt) if place in known]


def filled(prompt: str, chat: Messages, texts: Sequence[str]) -> str:
    """The prompt with the next of `texts` at each of those places."""
    known, unused = _urls_by_place(chat), iter(texts)
    return PLACE.sub(lambda found: next(unused) if found[0] in known else found[0], prompt)


def without_images(chat: Messages) -> Messages:
    """For where the projector is elsewhere. Each image then counts as the text of its place."""
    return [{name: value for name, value in each.items() if name != "images"} for each in chat]


def placeholder(what: str, why: str = "") -> str:
    """What the model reads in place of something that it can't take."""
    return f"({what} left out{': ' * bool(why)}{why})"


@contextlib.contextmanager
def decoded(urls: Sequence[str]) -> Iterator[list[Pixels | Unusable]]:
    """RGB rows, upright, for the length of the block. Nothing is fetched.

    An image is decoded only if it is within the limits, together with those before it. So a later
    one never changes what becomes of an earlier. Only one chat at a time has its pixels.
    """
    images: list[Pixels | Unusable] = []
    with pacing.heavy(pacing.IMAGES):
        try:
            n_bytes = 0
            for count, url in enumerate(urls, 1):
                n_bytes += len(url)
                if count > MOST_IMAGES or n_bytes > MOST_BYTES:
                    limit = f"{MOST_IMAGES} images, and {MOST_BYTES:,} bytes of them"
                    images.append(Unusable(f"a chat may have {limit}"))
                else:
                    taken = sum(each.size // 3 for each in images if isinstance(each, np.ndarray))
                    images.append(_pixels(url, MOST_PIXELS - taken))
            yield images
        finally:
            images.clear()  # an exception's traceback would keep them


def _urls_by_place(chat: Messages) -> dict[str, str]:
    return {place: url for message in chat for place, url in message.get("images", {}).items()}


def _pixels(url: str, most: int) -> Pixels | Unusable:
    from PIL import Image, ImageOps, UnidentifiedImageError

    if not _DATA_URL.match(url):
        return Unusable("an image must be a data URL in base64, since nothing is fetched")
    try:
        file = io.BytesIO(base64.b64decode(url.partition(",")[2]))
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > most:
                return Unusable(f"a chat's images may have {MOST_PIXELS:,} pixels in all")
            if max(image.size) > _MOST_ASPECT * min(image.size):
                return Unusable(f"it may be at most {_MOST_ASPECT} times as long as it is wide")
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except UnidentifiedImageError:
        return Unusable(f"an image must be one of {', '.join(_FORMATS)}")
    except Exception:  # Pillow raises many kinds, whose words may quote the file
        return Unusable("an image can't be used: it is damaged, or has too many pixels")
