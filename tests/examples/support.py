"""Helpers for the tests of the examples."""

import gzip

import numpy as np
from PIL import Image


def write_idx_dataset(directory, intensity=200, image_count=48):
    """Writes IDX files of two classes, whose pixels are 0 and `intensity`."""
    directory.mkdir(parents=True, exist_ok=True)
    labels = np.arange(image_count, dtype="uint8") % 2
    images = np.broadcast_to(labels[:, None, None] * intensity, (image_count, 28, 28))
    for prefix in ("train", "t10k"):
        for kind, array in [("images-idx3", images), ("labels-idx1", labels)]:
            header = (
                bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes()
            )
            content = gzip.compress(header + array.tobytes())
            (directory / f"{prefix}-{kind}-ubyte.gz").write_bytes(content)
    return str(directory)


def save_image(path, intensity=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (5, 3), intensity).save(path, lossless=True)
