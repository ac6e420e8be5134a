"""The pixels of a part of an image, with as little of the rest decoded as can be."""

import math
import re
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

Box = tuple[int, int, int, int]  # left, top, right, bottom

_BASELINE_FRAME, _SCAN, _END = 0xC0, 0xDA, b"\xff\xd9"
_ROWS_LEFT_OVER = re.compile("extraneous bytes before marker 0xd[0-79]")
_REDUCTIONS = 8, 4, 2  # by which a JPEG can be made smaller as it is decoded


def pixels_in(image: Image.Image, box: Box, side: int) -> np.ndarray:
    """They may be made smaller, but not to less than `side` either way."""
    is_jpeg = image.format in ("JPEG", "MPO")  # the second is a camera's, with a preview
    room = min(box[2] - box[0], box[3] - box[1]) // side if is_jpeg else 1
    by = next((each for each in _REDUCTIONS if each <= room), 1)
    left, top, right, bottom = (round(each / by) for each in box)
    if (rows := top_of(image, box[3], by)) is not None:
        return np.ascontiguousarray(rows[top:bottom, left:right])
    image.draft(None, (image.width // by, image.height // by))
    return np.array(in_colour(image.crop((left, top, right, bottom))))


def top_of(image: Any, rows: int, by: int) -> np.ndarray | None:
    """A plain JPEG is decoded from the top down, so one that is said to be shorter is done sooner.

    None for any other image, and for a damaged one, which Pillow then judges.
    """
    if image.format != "JPEG" or image.mode not in ("RGB", "L"):
        return None
    image.fp.seek(0)
    content, at = bytearray(image.fp.read()), 2
    while content[at : at + 1] == b"\xff" and content[at + 1] not in (_BASELINE_FRAME, _SCAN, 0xFF):
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    if content[at : at + 2] != bytes([0xFF, _BASELINE_FRAME]) or not content.endswith(_END):
        return None
    rows = min(rows + 4 * by, image.height)  # colours are smoothed over the next rows
    content[at + 5 : at + 7] = rows.to_bytes(2)
    pixels = np.empty((math.ceil(rows / by), math.ceil(image.width / by), 3), np.uint8)
    least = {"min_height": pixels.shape[0], "min_width": pixels.shape[1]}
    try:
        if simplejpeg.decode_jpeg_header(content, **least)[:2] != pixels.shape[:2]:
            return None
    except ValueError:
        return None
    try:  # strictly, or a failure that follows a warning would pass for a success
        simplejpeg.decode_jpeg(content, buffer=pixels, **least)
    except ValueError as error:
        return pixels if _ROWS_LEFT_OVER.search(str(error)) else None
    return pixels


def in_colour(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip rather than scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGBA").convert("RGB")
