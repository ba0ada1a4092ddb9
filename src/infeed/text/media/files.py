"""An image or a clip of audio: its size from its header when it is loaded, and its content when a batch needs it.

An example keeps its media in the field MEDIA, as bytes: a line of JSON with the first six entries of each `Medium`,
and then the content of those that lie in no local file, end to end. The field is empty if there are none.
"""

import base64
import importlib
import io
import json
import os
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np

from infeed.arrays.frameworks import as_array
from infeed.errors import BadExample
from infeed.readers.records import Extent
from infeed.store.errors import NotFound, StoreError, is_outage
from infeed.store.urls import Location, Url, is_url
from infeed.text.extras import bad_part

# Those that Pillow decodes itself. For EPS it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_START, _END = 1 << 12, 1 << 14  # bytes of a file that have a checksum, and that are searched for its closing mark
_LONGEST_PATH = 1024  # characters. A longer text is base 64.
_ORIENTATION = 0x0112  # the tag in EXIF. From 5 on, the image lies on its side.


class Medium(NamedTuple):
    kind: str  # "image" or "audio"
    size: Sequence[int]  # an upright image's height and width, or a clip's samples and their rate
    tokens: Sequence[int]  # where those that stand for it start and end in the example
    file: Extent | None  # unless the example holds its content
    length: int  # in bytes
    checksum: int  # of its start
    content: bytes = b""


def packed(media: Sequence[Medium]) -> bytes:
    head = [json.dumps([medium[:-1] for medium in media]).encode(), b"\n"] if media else []
    return b"".join([*head, *(medium.content for medium in media)])


def unpacked(field: bytes | None, with_content: bool = True) -> list[Medium]:
    if not field:
        return []
    media, at = [], field.index(b"\n") + 1
    for kind, size, tokens, file, length, checksum in json.loads(field[:at]):
        content = field[at : at + length] if with_content and not file else b""
        media.append(Medium(kind, size, tokens, file and Extent(*file), length, checksum, content))
        at += 0 if file else length
    return media


def _library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(f"The data has media that need {name}: pip install 'infeed[{extra}]'.") from None


def local_path(reference: Any, folder: Location | None) -> str | None:
    """The absolute path, if `reference` names a local file. `folder` is that of the data file."""
    reference = os.fspath(reference) if isinstance(reference, os.PathLike) else reference
    if not isinstance(reference, str) or reference.startswith("data:") or len(reference) > _LONGEST_PATH:
        return None
    if reference.startswith("file://"):
        return url2pathname(urlsplit(reference).path)
    if is_url(reference) or (isinstance(folder, Url) and not os.path.isabs(reference)):
        return None
    return os.path.abspath(os.path.join(folder if isinstance(folder, Path) else "", os.path.expanduser(reference)))


def _located(kind: str, reference: Any, folder: Location | None, fetch_urls: bool, rate: int) -> Extent | bytes:
    """Where the content lies, or else the content."""
    if isinstance(reference, Extent | bytes):
        return reference
    if path := local_path(reference, folder):
        return Extent(path)
    if not isinstance(reference, str):
        return _image_file(reference) if kind == "image" else _audio_file(reference, rate)
    if reference.startswith("data:") or (len(reference) > _LONGEST_PATH and not is_url(reference)):
        return base64.b64decode(reference.rpartition(",")[2])
    if not is_url(reference):
        assert isinstance(folder, Url)
        return (folder / reference).read_bytes()
    if not fetch_urls:
        cause = f"the {kind} {Url(reference)!s:.200} is at a web address, which is not fetched unasked"
        raise bad_part(f"the {kind} is at a web address", cause, "Pass fetch_urls=True (--fetch-urls), or give a path.")
    return Url(reference).read_bytes()


def _image_file(given: Any) -> Extent | bytes:
    """A PIL image that has not been decoded yet stays so. Any other is kept without loss."""
    pil = _library("PIL.Image", "vision")
    image = given if isinstance(given, pil.Image) else pil.fromarray(as_array(given))
    if getattr(image, "tile", None) and image.fp and not image.tell():
        if isinstance(image.fp, io.BytesIO):
            return image.fp.getvalue()
        if image.filename:
            return Extent(os.path.abspath(image.filename))
    image, file = _library("PIL.ImageOps", "vision").exif_transpose(image), io.BytesIO()
    if image.has_transparency_data:
        image.convert("RGBA").save(file, "PNG", compress_level=0)
    else:
        image.convert("RGB").save(file, "PPM")
    return file.getvalue()


def _audio_file(given: Any, rate: int) -> bytes:
    """Bare samples are at the `rate` of the processor."""
    if isinstance(given, Mapping):
        given, rate = given["array"], given.get("sampling_rate") or rate
    if (samples := as_array(given)).dtype.kind != "f" or samples.ndim != 1:
        raise ValueError(f"its samples are {samples.dtype}{list(samples.shape)}, and not one channel of floats")
    _library("soundfile", "audio").write(file := io.BytesIO(), samples, int(rate), "FLOAT", format="WAV")
    return file.getvalue()


def _opened(source: Extent | bytes) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not os.path.isfile(source.path):  # Opening a pipe would wait for ever.
        raise FileNotFoundError(source.path)
    if source.size is None:
        return open(source.path, "rb")
    with open(source.path, "rb") as file:
        file.seek(source.offset)
        return io.BytesIO(file.read(source.size))


@contextmanager
def _blaming(kind: str, reference: Any) -> Iterator[None]:
    """Turn what a bad file raises into a fault of its record. A decoder may raise nearly anything."""
    try:
        yield
    except (BadExample, ImportError, MemoryError):
        raise
    except Exception as error:
        is_missing = isinstance(error, FileNotFoundError | NotFound)
        if not is_missing and (isinstance(error, StoreError) or is_outage(error)):
            raise
        name = reference.path if isinstance(reference, Extent) else reference
        is_named = isinstance(name, os.PathLike) or (isinstance(name, str) and local_path(name, None))
        what = f"the {kind} {os.fspath(name)!r}" if is_named else f"an {kind}" + " clip" * (kind == "audio")
        if is_missing:
            remedy = "A relative path starts at the folder of its data file, or else at the working directory."
            raise bad_part(f"the {kind} is missing", f"{what} is missing ({error})", remedy) from None
        cause = f"{what} is damaged, or in no known format ({str(error).partition(' <_io')[0]})"
        raise bad_part(f"the {kind} is damaged", cause, "Fetch it again, or remove the example.") from None


def _image_in(file: IO[bytes]) -> Any:
    pil = _library("PIL.Image", "vision")
    try:
        image = pil.open(file, formats=[name for name in _FORMATS if name in pil.registered_extensions().values()])
    except (pil.DecompressionBombError, pil.DecompressionBombWarning):
        image = None
    if image is None or image.width * image.height > (pil.MAX_IMAGE_PIXELS or sys.maxsize):
        cause = f"an image has more than the limit of {pil.MAX_IMAGE_PIXELS:,} pixels"
        raise bad_part("the image is too large", cause, "Scale it down, or raise PIL.Image.MAX_IMAGE_PIXELS.")
    return image


def _upright(image: Any) -> Any:
    _library("PIL.ImageOps", "vision").exif_transpose(image, in_place=True)
    return image


def _image_size(file: IO[bytes], length: int) -> tuple[int, int]:
    """A file that is cut off has a sound header too. So one that does not show that it is whole is decoded."""
    file.seek(max(0, length - _END))
    end = file.read()
    image = _image_in(file)
    if image.format in ("JPEG", "MPO"):  # A thumbnail in the header has a closing mark of its own.
        is_whole = end.rfind(b"\xff\xd9") > end.rfind(b"\xff\xda")
    elif image.format == "PNG":  # Pillow finds EXIF that comes after the pixels only by decoding them.
        is_whole = b"IEND" in end[-12:] and (b"eXIf" not in end or "exif" in image.info)
    elif image.format == "PPM":
        is_whole = length >= image.tile[0][2] + image.width * image.height * len(image.getbands())
    else:
        is_whole = image.format in ("WEBP", "AVIF")  # Opening these has gone through all of the file.
    if not is_whole:
        return _upright(image).height, image.width
    lies_down = _library("PIL.Image", "vision").Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8)
    return (image.width, image.height) if lies_down else (image.height, image.width)


def _audio_size(file: IO[bytes]) -> tuple[int, int]:
    file.seek(0)
    if not (info := _library("soundfile", "audio").info(file)).frames:
        raise ValueError("it has no samples")
    return info.frames, info.samplerate


def measured(kind: str, reference: Any, folder: Location | None, fetch_urls: bool, rate: int) -> Medium:
    """What a record's `reference` stands for, as yet without its tokens. Raises BadExample."""
    with _blaming(kind, reference):
        source = _located(kind, reference, folder, fetch_urls, rate)
        with _opened(source) as file:
            checksum, length = zlib.crc32(file.read(_START)), file.seek(0, os.SEEK_END)
            size = _image_size(file, length) if kind == "image" else _audio_size(file)
    if isinstance(source, bytes):
        return Medium(kind, size, (), None, length, checksum, source)
    return Medium(kind, size, (), source, length, checksum)


def samples_at(size: Sequence[int], rate: int) -> int:
    """How many samples a clip of this size has at another rate."""
    return -(-size[0] * rate // size[1])


def decoded(medium: Medium, rate: int) -> Any:
    """An upright PIL image, or one channel of samples at `rate`. Raises BadExample."""
    with _blaming(medium.kind, medium.file), _opened(medium.file or medium.content) as file:
        if (zlib.crc32(file.read(_START)), file.seek(0, os.SEEK_END)) != (medium.checksum, medium.length):
            cause = f"the {medium.kind} {medium.file and medium.file.path!r} has changed since the data was loaded"
            raise bad_part(f"the {medium.kind} has changed", cause, "Load or prepare the data again.")
        file.seek(0)
        if medium.kind == "image":
            return _upright(_image_in(file))
        channels, own = _library("soundfile", "audio").read(file, dtype="float32", always_2d=True)
    samples, count = channels.mean(axis=1), samples_at(medium.size, rate)
    samples = samples if own == rate else _library("soxr", "audio").resample(samples, own, rate)
    return np.pad(samples[:count], (0, max(0, count - len(samples))))
