"""The IDX reader, and the tfds builder that serves local data."""

import numpy as np
import pytest

from tests.examples.support import save_image, write_idx_dataset
from tests.support import requires_backend

pytestmark = requires_backend("tensorflow")


def test_idx_dataset_round_trips_and_invalidates_cache(tmp_path):
    from local_datasets import open_dataset

    for intensity in (200, 100):
        builder = open_dataset(write_idx_dataset(tmp_path / "idx", intensity))
        data = builder.as_dataset(split="test", as_supervised=True, batch_size=-1)
        images, labels = (tensor.numpy() for tensor in data)
        assert images.shape == (48, 28, 28, 1)
        assert (images == labels.reshape(-1, 1, 1, 1) * intensity).all()
    with pytest.raises(FileNotFoundError, match="train-images"):
        open_dataset(str(tmp_path / "missing"))


def test_idx_file_names_and_dtypes(tmp_path):
    import idx2numpy
    from local_datasets import read_idx_splits

    write_idx_dataset(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").rename(tmp_path / "T10K-LABELS.GZ")
    nested_directory = tmp_path / "train-images-idx3-ubyte"
    nested_directory.mkdir()
    (tmp_path / "train-images-idx3-ubyte.gz").unlink()
    path = str(nested_directory / nested_directory.name)
    idx2numpy.convert_to_file(path, np.full((48, 2, 2), 7, "int32"))
    splits = read_idx_splits(tmp_path)
    assert splits["train"][0].tolist() == [[[[7]] * 2] * 2] * 48
    assert splits["test"][1].tolist() == [0, 1] * 24
    idx2numpy.convert_to_file(path, np.full((48, 2, 2), 0.5, "float32"))
    with pytest.raises(ValueError, match=r"float32 images.*from 0\.5 to 0\.5"):
        read_idx_splits(tmp_path)


def test_error_names_truncated_idx_file(tmp_path):
    from local_datasets import read_idx_splits

    write_idx_dataset(tmp_path)
    path = tmp_path / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(ValueError, match=f"Cannot read .*{path.name}: "):
        read_idx_splits(tmp_path)


def test_renaming_a_split_invalidates_cache(tmp_path):
    from local_datasets import open_dataset

    for name in ("Train/a/0.png", "Test/a/0.png"):
        save_image(tmp_path / "images" / name)
    assert set(open_dataset("images").info.splits) == {"train", "test"}
    (tmp_path / "images/Test").rename(tmp_path / "images/val")
    assert set(open_dataset("images").info.splits) == {"train", "validation"}
