"""`Image`: a figure that a cell showed, or a picture that a task holds."""

import base64
import hashlib
import io
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from townsim.errors import UsageError

MAX_BYTES = 3_750_000
"""Bytes in one image. As base64 that is 5 MB, the lowest limit among the large providers."""
MAX_SIDE = 1_568
"""Pixels on the longer side of an image that townsim draws. Models scale larger ones down."""
_LEAST_DPI = 40
"""Below this, text is too small to be drawn at all."""
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


@dataclass(frozen=True)
class Image:
    """The bytes of a PNG, JPEG, GIF or WebP file, and a few words on what it shows."""

    data: bytes
    description: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes) or not self.media_type:
            raise ValueError("it is not a PNG, JPEG, GIF or WebP file")
        if len(self.data) > MAX_BYTES:
            raise ValueError(
                f"it has over {MAX_BYTES:,} bytes. Give PIL.Image.open(path), which is scaled down"
            )

    @property
    def media_type(self) -> str:
        return next((kind for kind, start in _SIGNATURES.items() if re.match(start, self.data)), "")

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()[:32]

    @property
    def url(self) -> str:
        """The image as a `data:` URL."""
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).expanduser().write_bytes(self.data)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, bytes]:
        return {self.media_type: self.data}

    def __repr__(self) -> str:
        return f"<Image {self.description!r}, {self.media_type}, {len(self.data):,} bytes>"


def is_a(value: object, module: str, name: str) -> bool:
    """Whether the value is of a library's class. The library is not imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def is_drawable(value: object) -> bool:
    return is_a(value, "matplotlib.figure", "Figure") or is_a(value, "PIL.Image", "Image")


def drawn(value: Any) -> Image:
    """A matplotlib figure or a PIL image as a PNG, scaled down to fit the limits."""
    import PIL.Image
    import PIL.ImageOps

    picture: Any
    if isinstance(value, PIL.Image.Image):
        picture, words = PIL.ImageOps.exif_transpose(value), f"{value.width}x{value.height} image"
    else:
        file, fitting = io.BytesIO(), MAX_SIDE / max(value.get_size_inches())
        dpi = min(value.dpi, max(fitting, _LEAST_DPI))
        value.savefig(file, format="png", dpi=dpi, bbox_inches="tight", transparent=False)
        picture, words = PIL.Image.open(file), _words_on(value)
    if picture.mode.startswith(("I", "F")):  # converting would clip all above 255 to white
        picture = picture.convert("F")
        low, high = picture.getextrema()
        picture = picture.point(lambda level: (level - low) * (255 / (high - low or 1)))
    picture, side = picture.convert("RGBA" if picture.has_transparency_data else "RGB"), MAX_SIDE
    while True:
        picture.thumbnail((side, side))
        picture.save(file := io.BytesIO(), "png")
        if file.tell() <= MAX_BYTES:
            return Image(file.getvalue(), words)
        side = max(picture.size) * 3 // 4


def _words_on(figure: Any) -> str:
    """A figure's titles and axis labels, which are all that a model without sight learns of it."""
    parts = [figure.get_suptitle()]
    for axes in figure.axes:
        labels = " against ".join(filter(None, [axes.get_ylabel(), axes.get_xlabel()]))
        parts.append(", ".join(filter(None, [axes.get_title() or axes.get_title("left"), labels])))
    words = " ".join("; ".join(dict.fromkeys(filter(None, parts))).split())
    return words.encode(errors="replace").decode()[:200] or "untitled"


def images_of(given: Any) -> tuple[Image, ...]:
    """A task's images, from paths, bytes, PIL images, matplotlib figures and `Image`s."""
    return tuple(map(_image_of, given if isinstance(given, list | tuple) else [given]))


def _image_of(value: Any) -> Image:
    try:
        if isinstance(value, Image):
            return value
        if is_drawable(value):
            return drawn(value)
        if isinstance(value, str | os.PathLike):
            with Path(value).expanduser().open("rb") as file:
                return Image(file.read(MAX_BYTES + 1))
        if isinstance(value, bytes):
            return Image(value)
        why = "give a path, bytes, a PIL image or a matplotlib figure"
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or str(error)
    named = repr(str(value))[:200] if isinstance(value, str | os.PathLike) else type(value).__name__
    raise UsageError(f"{named} cannot be used as an image: {why}.")
