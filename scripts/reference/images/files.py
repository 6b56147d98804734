"""Seeded image files of every kind that the launcher decodes."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_ORIENTATION = 0x0112
# Each pass's first row and column, and its steps down and across.
_ADAM7 = [
    (0, 0, 8, 8),
    (0, 4, 8, 8),
    (4, 0, 8, 4),
    (0, 2, 4, 4),
    (2, 0, 4, 2),
    (0, 1, 2, 2),
    (1, 0, 2, 1),
]
# By colour type: its name, channels and depths.
_PNG_KINDS = {
    0: ("grey", 1, [1, 2, 4, 8, 16]),
    2: ("rgb", 3, [8, 16]),
    3: ("palette", 1, [1, 2, 4, 8]),
    4: ("grey-alpha", 2, [8, 16]),
    6: ("rgba", 4, [8, 16]),
}

Files = Iterator[tuple[str, bytes]]


def picture(width: int, height: int, mode: str = "RGB", seed: int = 0) -> Image.Image:
    """Slopes, with noise in patches, so that both rounding and clipping show."""
    y, x, channel = np.indices((height, width, Image.getmodebands(mode)))
    noise = np.random.RandomState(seed).randint(0, 256, y.shape)
    values = np.where((x // 9 + y // 7) % 3 == 0, noise, x * (channel + 2) + y * (5 - channel))
    return Image.frombytes(mode, (width, height), values.astype(np.uint8).tobytes())


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def _png(samples: NDArray[Any], kind: int, depth: int, interlaced: bool, extra: bytes) -> bytes:
    """Pillow writes neither interlacing nor most depths."""

    def line(row: NDArray[Any]) -> bytes:
        bits = row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1
        return b"\0" + np.packbits(bits.astype(np.uint8)).tobytes()

    passes = _ADAM7 if interlaced else [(0, 0, 1, 1)]
    rows = (row for y, x, down, across in passes for row in samples[y::down, x::across])
    header = struct.pack(">II5B", *samples.shape[1::-1], depth, kind, 0, 0, interlaced)
    pixels = _chunk(b"IDAT", zlib.compress(b"".join(map(line, rows))))
    return b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", header) + extra + pixels + _chunk(b"IEND", b"")


def _pngs() -> Files:
    random = np.random.RandomState(1)
    for kind, (name, channels, depths) in _PNG_KINDS.items():
        for depth in depths:
            samples = random.randint(0, 2**depth, (13, 21, channels))
            samples[:4] >>= depth // 2
            extra = _chunk(b"gAMA", struct.pack(">I", 70_000))
            clear = samples[0, 0].astype(">u2").tobytes()
            if name == "palette":
                extra += _chunk(b"PLTE", random.bytes(3 * 2**depth))
                clear = b"\0\x80"
            yield f"{name}-{depth}.png", _png(samples, kind, depth, False, extra)
            yield f"{name}-{depth}-interlaced.png", _png(samples, kind, depth, True, extra)
            if channels % 2:
                extra += _chunk(b"tRNS", clear)
                yield f"{name}-{depth}-clear.png", _png(samples, kind, depth, False, extra)


def _with_sampling(jpeg: bytes, factors: int) -> bytes:
    """The same blocks in another arrangement, for samplings that Pillow does not write."""
    at = jpeg.index(b"\xff\xc0") + 11
    return jpeg[:at] + bytes([factors]) + jpeg[at + 1 :]


def _jpegs() -> Files:
    for width, height in [(1, 1), (3, 18), (67, 45)]:
        for sampling in range(3):
            for scans, options in [("plain", {}), ("progressive", {"progressive": True})]:
                file = saved(picture(width, height), "JPEG", subsampling=sampling, **options)
                yield f"{width}x{height}-{sampling}-{scans}.jpg", file
    for quality in [1, 100]:
        yield f"quality-{quality}.jpg", saved(picture(90, 70), "JPEG", quality=quality)
    yield "440.jpg", _with_sampling(saved(picture(64, 64), "JPEG", subsampling=1), 0x12)
    yield "411.jpg", _with_sampling(saved(picture(64, 64), "JPEG", subsampling=2), 0x41)
    yield "grey.jpg", saved(picture(67, 45, "L"), "JPEG")
    cmyk = saved(picture(67, 45, "CMYK"), "JPEG", quality=95)
    transform = cmyk.index(b"Adobe") + 11
    yield "cmyk.jpg", cmyk
    yield "ycck.jpg", cmyk[:transform] + b"\2" + cmyk[transform + 1 :]
    plain = saved(picture(67, 45), "JPEG")
    yield "padded.jpg", plain.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1) + b"a phone's own data"


def _webps() -> Files:
    for mode in ["RGB", "RGBA"]:
        for width, height in [(1, 1), (67, 45)]:
            image, name = picture(width, height, mode), f"{mode.lower()}-{width}x{height}"
            yield f"{name}-lossy.webp", saved(image, "WEBP", quality=60)
            yield f"{name}-lossless.webp", saved(image, "WEBP", lossless=True)


def _gifs() -> Files:
    image = picture(67, 45).quantize(50)
    plain = saved(image, "GIF", interlace=False)
    yield "plain.gif", plain
    yield "interlaced.gif", saved(image, "GIF", interlace=True)
    yield "grey.gif", saved(picture(67, 45, "L"), "GIF")
    yield "clear.gif", saved(image, "GIF", transparency=7, background=3)
    yield "inset.gif", plain[:6] + struct.pack("<HH", 80, 50) + plain[10:]


def every_kind() -> Files:
    for files in [_pngs(), _jpegs(), _webps(), _gifs()]:
        yield from files
    frames = [picture(40, 24, seed=seed) for seed in range(2)]
    for kind in ["png", "webp", "gif"]:
        yield f"animated.{kind}", saved(frames[0], kind, save_all=True, append_images=frames[1:])
    for orientation in range(10):
        exif = Image.Exif()
        exif[_ORIENTATION] = orientation
        exif.endian = "<>"[orientation % 2]
        for kind in ["jpeg", "png", "webp"]:
            yield f"turned-{orientation}.{kind}", saved(frames[0], kind, exif=exif.tobytes())
