"""The reader of SPLIT/CLASS/ directories: pixel formats and directory layouts."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.examples.support import save_image
from tests.support import requires_backend

pytestmark = [
    requires_backend("tensorflow"),
    pytest.mark.filterwarnings("error:Skipped"),
]
GRAY = np.array([[0, 51], [204, 255]], "uint8")
MASK = np.array([[0, 1], [1, 0]], "uint8")


def read_splits(directory):
    from local_datasets import read_directory_splits

    return read_directory_splits(directory, 2)


def summarize_splits(directory):
    """Maps each split to its (first pixel, label) pairs."""
    return {
        split: list(zip(images[:, 0, 0, 0].tolist(), labels.tolist(), strict=True))
        for split, (images, labels) in read_splits(directory).items()
    }


@pytest.fixture
def round_trip(tmp_path):
    """Saves 2x2 images as one class, and returns the red channels that are read."""
    (tmp_path / "train/a").mkdir(parents=True)

    def save_and_read(suffix, *images, **options):
        for index, image in enumerate(images):
            image.save(tmp_path / f"train/a/{index}{suffix}", **options)
        return read_splits(tmp_path)["train"][0][..., 0].tolist()

    return save_and_read


@pytest.mark.parametrize(
    ("suffix", "dtype", "white_level"),
    [
        (".png", "uint16", 65535),
        (".pgm", "uint16", 65535),
        (".tif", ">u2", 65535),
        (".tif", "uint16", 4095),
        (".png", "uint16", 255),
        (".tif", "int32", 255),
        (".tif", "int32", 2**31 - 1),
        (".tif", "float32", 1),
        (".pfm", "float32", 1),
        (".tif", "float32", 255),
        (".tif", "float32", 1.02),
        (".tif", "float32", 1e-3),
    ],
)
def test_high_bit_depth_images_share_one_scale(round_trip, suffix, dtype, white_level):
    expected = [GRAY, GRAY // 51, GRAY * 0]
    images = [Image.fromarray((x / 255 * white_level).astype(dtype)) for x in expected]
    assert round_trip(suffix, *images) == [x.tolist() for x in expected]


def test_mixed_bit_depths_agree(round_trip):
    gray = GRAY // 2
    arrays = gray, gray.astype("uint16") * 257, (gray / 255).astype("float32")
    assert round_trip(".tif", *map(Image.fromarray, arrays)) == [gray.tolist()] * 3


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_error_names_image_with_invalid_pixels(round_trip, value):
    with pytest.raises(ValueError, match=r"0\.tif: .*finite and non-negative"):
        round_trip(".tif", Image.new("F", (2, 2), value))


@pytest.mark.parametrize("intensity", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_alpha_channel_is_composited_on_gray(round_trip, mode, intensity):
    image = Image.new("L", (2, 2), intensity).convert(mode)
    image.putalpha(Image.fromarray(MASK * 255))
    assert round_trip(".png", image) == [[[128, intensity], [intensity, 128]]]


@pytest.mark.parametrize("suffix", [".png", ".gif"])
def test_palette_transparency_is_composited_on_gray(round_trip, suffix):
    image = Image.frombytes("P", (2, 2), MASK.tobytes())
    image.putpalette([0, 0, 0, 1, 1, 1])
    assert round_trip(suffix, image, transparency=0) == [[[128, 1], [1, 128]]]


@pytest.mark.parametrize("mode", ["1", "CMYK", "P", "RGB"])
def test_color_modes(round_trip, mode):
    image = Image.fromarray(MASK * 255).convert(mode)
    assert round_trip(".TIF", image) == [(MASK * 255).tolist()]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_exif_orientation_is_applied(round_trip, suffix, dtype):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = Image.fromarray(np.rot90(GRAY).astype(dtype))
    assert round_trip(suffix, rotated, exif=exif) == [GRAY.tolist()]


def test_split_aliases_subdirectories_and_symlinks(tmp_path):
    names = [
        *("Train/a/0.png", "Train/a/nested/1.BMP", "Train/__other__/0.webp"),
        *("Test/a/0.png", "VAL/a/0.png", "valid/a/0.png", ".store/0.png"),
        *("Train/.ipynb_checkpoints/0.png", "__MACOSX/Train/a/0.png", "Test/a/._0.png"),
    ]
    for intensity, name in enumerate(names):
        save_image(tmp_path / name, intensity)
    (tmp_path / "Train/b").symlink_to(tmp_path / ".store")
    assert summarize_splits(tmp_path) == {
        "train": [(2, 0), (0, 1), (1, 1), (6, 2)],
        "test": [(3, 1)],
        "validation": [(4, 1), (5, 1)],
    }


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("train/a/paper.pdf", "no image suffix"),
        ("train/a/features.h5", "no image suffix"),
        ("train/a/photo.heic", "no image suffix"),
        ("train/docs/notes.txt", "no image suffix"),
        ("preview.png", "not under SPLIT/CLASS/"),
        ("test/unlabelled.png", "not under SPLIT/CLASS/"),
        ("holdout/a/1.png", "not under SPLIT/CLASS/"),
    ],
)
def test_warning_names_skipped_file(tmp_path, name, reason):
    save_image(tmp_path / "train/z/0.png", 7)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("not an image")
    with pytest.warns(UserWarning, match=f"{reason}.*{name}"):
        assert summarize_splits(tmp_path) == {"train": [(7, 0)]}


def test_rejects_classes_without_train_images(tmp_path):
    save_image(tmp_path / "val/b/0.png")
    with pytest.raises(ValueError, match="no images under train/CLASS/"):
        read_splits(tmp_path)
    save_image(tmp_path / "train/a/0.png")
    with pytest.raises(ValueError, match=r"val/b/0\.png is of class 'b'"):
        read_splits(tmp_path)
