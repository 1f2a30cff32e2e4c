"""tensorflow-datasets builders for images that are already on disk."""

import collections
import contextlib
import gzip
import hashlib
import warnings
from pathlib import Path

import idx2numpy
import numpy as np
import tensorflow_datasets as tfds
from PIL import Image, ImageOps

Splits = dict[str, tuple[np.ndarray, np.ndarray]]
# Lower-case directory name: split.
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Pillow registers these formats, but cannot decode them on its own.
UNREADABLE_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PALM", "PDF", "WMF"}
IMAGE_SUFFIXES = {
    suffix
    for suffix, image_format in Image.registered_extensions().items()
    if image_format not in UNREADABLE_FORMATS
}
# Mid-gray, so that both black and white foregrounds stay visible.
BACKGROUND_COLOR = (128, 128, 128)
# The conventional value of white in float, 8-bit, 12-bit and 16-bit data.
WHITE_LEVELS = (1, 255, 4095, 65535)


class LocalImages(tfds.core.GeneratorBasedBuilder):
    """Serves uint8 arrays, given as {split: (images, labels)}."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, splits: Splits, **kwargs):
        self._splits = splits
        # The config name is a content hash, so that tfds's cache is never stale.
        arrays = (array for pair in splits.values() for array in pair)
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays))
        digest.update(repr({name: x.shape for name, (x, _) in splits.items()}).encode())
        config = tfds.core.BuilderConfig(name=digest.hexdigest()[:16])
        super().__init__(config=config, **kwargs)

    def _info(self):
        images, _ = self._splits["train"]
        image = tfds.features.Tensor(
            shape=images.shape[1:], dtype=np.uint8, encoding="bytes"
        )
        label = tfds.features.ClassLabel(
            num_classes=1 + max(int(y.max()) for _, y in self._splits.values())
        )
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict({"image": image, "label": label}),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, dl_manager):
        return {name: self._generate_examples(*s) for name, s in self._splits.items()}

    def _generate_examples(self, images, labels):
        for key, (image, label) in enumerate(zip(images, labels, strict=True)):
            yield key, {"image": image, "label": int(label)}


def find_files(directory: Path, pattern: str = "*") -> list[Path]:
    """Lists files at any depth, without metadata such as `._0.png` or `__MACOSX/`."""
    paths = directory.rglob(pattern, case_sensitive=False, recurse_symlinks=True)
    return sorted(
        path
        for path in paths
        if not path.is_dir()
        and not any(
            part.startswith((".", "__MACOSX"))
            for part in path.relative_to(directory).parts
        )
    )


@contextlib.contextmanager
def add_path_to_errors(path: Path):
    """Decoders raise many exception types, and most messages omit the file."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def read_idx(directory: Path, pattern: str) -> np.ndarray:
    """Reads the IDX file, gzipped or not, in or under `directory`."""
    paths = find_files(directory, pattern)
    if not paths:
        raise FileNotFoundError(
            f"{directory} has no `train` directory, and no IDX file {pattern}"
        )
    open_file = gzip.open if paths[0].suffix.lower() == ".gz" else open
    with add_path_to_errors(paths[0]), open_file(paths[0], "rb") as file:
        return idx2numpy.convert_from_file(file)


def read_idx_splits(directory: Path) -> Splits:
    splits = {}
    for split, prefix in {"train": "train", "test": "t10k"}.items():
        images = read_idx(directory, f"{prefix}-images*")
        if not np.isin(images, np.arange(256)).all():
            raise ValueError(
                f"The {images.dtype.name} images in {directory} must be integers "
                f"from 0 to 255. They range from {images.min()} to {images.max()}."
            )
        images = images.astype("uint8").reshape(*images.shape[:3], -1)
        splits[split] = images, read_idx(directory, f"{prefix}-labels*").astype("int64")
    return splits


def read_image(path: Path, size: int) -> np.ndarray:
    """Returns uint8 RGB, or unscaled int32 or float32 for high-bit-depth grayscale."""
    with add_path_to_errors(path), Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            # Pillow's conversion to RGB would clip these modes to [0, 255].
            pixels = np.asarray(image, "float32" if image.mode == "F" else "int32")
            if not (np.isfinite(pixels) & (pixels >= 0)).all():
                raise ValueError(
                    "pixel values must be finite and non-negative, but range "
                    f"from {pixels.min()} to {pixels.max()}"
                )
            # Bilinear resampling cannot overshoot the input range.
            resample = Image.Resampling.BILINEAR
            return np.asarray(Image.fromarray(pixels).resize((size, size), resample))
        foreground = image.convert("RGBA")
        composite = Image.new("RGB", image.size, BACKGROUND_COLOR)
        composite.paste(foreground, mask=foreground)
        return np.asarray(composite.resize((size, size)))


def convert_to_uint8(images: list[np.ndarray]) -> np.ndarray:
    """Stacks `read_image`'s results as uint8 RGB.

    A high-bit-depth file does not state its range, so all images of one dtype share
    a white level: the one of `WHITE_LEVELS` that their maximum fits with at most 4
    unused bits, or else that maximum.
    """
    white_levels = {}
    for dtype in {image.dtype for image in images if image.ndim == 2}:
        maximum = max(image.max() for image in images if image.dtype == dtype) or 1
        candidates = (level for level in WHITE_LEVELS if level / 16 < maximum <= level)
        white_levels[dtype] = next(candidates, maximum)
    rgb_images = np.empty((len(images), *images[0].shape[:2], 3), "uint8")
    for index, image in enumerate(images):
        if image.ndim == 2:
            image = np.rint(image[..., None] / white_levels[image.dtype] * 255)
        rgb_images[index] = image
    return rgb_images


def find_labelled_images(directory: Path) -> list[tuple[Path, str, str]]:
    """Returns (path, split, class name) of each image, and warns of other files."""
    examples, skipped = [], collections.defaultdict(list)
    for path in find_files(directory):
        parts = path.relative_to(directory).parts
        if path.suffix.lower() not in IMAGE_SUFFIXES:
            skipped["no image suffix that Pillow reads"].append(path)
        elif len(parts) < 3 or parts[0].lower() not in SPLIT_NAMES:
            reason = f"not under SPLIT/CLASS/, with SPLIT in {list(SPLIT_NAMES)}"
            skipped[reason].append(path)
        else:
            examples.append((path, SPLIT_NAMES[parts[0].lower()], parts[1]))
    for reason, paths in skipped.items():
        listing = ", ".join(map(str, paths[:5])) + ", ..." * (len(paths) > 5)
        warnings.warn(
            f"Skipped {len(paths)} file(s) ({reason}): {listing}", stacklevel=2
        )
    return examples


def read_directory_splits(directory: Path, size: int) -> Splits:
    """Reads the images at any depth under `directory`/SPLIT/CLASS/."""
    examples = find_labelled_images(directory)
    class_names = sorted({name for _, split, name in examples if split == "train"})
    if not class_names:
        raise ValueError(f"{directory} has no images under train/CLASS/")
    class_ids = {name: index for index, name in enumerate(class_names)}
    for path, _, name in examples:
        if name not in class_ids:
            raise ValueError(f"{path} is of class {name!r}, which has no train images")
    images = convert_to_uint8([read_image(path, size) for path, _, _ in examples])
    labels = np.array([class_ids[name] for _, _, name in examples])
    splits = np.array([split for _, split, _ in examples])
    return {
        split: (images[splits == split], labels[splits == split])
        for split in np.unique(splits).tolist()
    }


def prepare_builder(splits: Splits) -> tfds.core.DatasetBuilder:
    builder = LocalImages(splits)
    download_config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_config=download_config)
    return builder


def open_dataset(source: str, size: int = 32) -> tfds.core.DatasetBuilder:
    """Opens a tfds name, a directory of IDX files, or one of SPLIT/CLASS/image files.

    Image files are read at `size` by `size`.
    """
    directory = Path(source).expanduser()
    subdirectories = directory.glob("*/")
    if any(SPLIT_NAMES.get(path.name.lower()) == "train" for path in subdirectories):
        return prepare_builder(read_directory_splits(directory, size))
    if directory.is_dir() or directory.is_absolute():
        return prepare_builder(read_idx_splits(directory))
    builder = tfds.builder(source)
    builder.download_and_prepare()
    return builder
