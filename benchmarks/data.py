"""The image and tabular datasets of the benchmarks, as NumPy arrays."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

# (inputs, targets)
Dataset = tuple[np.ndarray, np.ndarray]


def get_output_directory(*parts: str) -> Path:
    """Returns `$BENCHMARK_OUTPUT/parts`, and creates it if it is missing."""
    directory = Path(os.environ.get("BENCHMARK_OUTPUT", "output"), *parts)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_dataset_directory(name: str) -> Path:
    return Path(os.environ.get("BENCHMARK_DATA", "data"), name)


def load_or_compute_arrays(
    name: str, compute: Callable[[], list[np.ndarray]]
) -> list[np.ndarray]:
    """Returns the arrays cached in `name`.npz, and calls `compute` on a cache miss."""
    path = get_output_directory("data") / f"{name}.npz"
    if not path.exists():
        # An atomic rename, so that an interruption leaves no partial file.
        temporary_path = path.with_suffix(f".{os.getpid()}.npz")
        np.savez(temporary_path, *compute())
        temporary_path.replace(path)
    with np.load(path) as arrays:
        return list(arrays.values())


def get_cache_name(name: str) -> str:
    """Distinguishes a local copy of dataset `name` from tfds's, which may differ."""
    return f"{name}-local" if get_dataset_directory(name).is_dir() else name


def load_images(name: str) -> tuple[Dataset, Dataset]:
    """Loads standardized train and test images from `$BENCHMARK_DATA/name` or tfds."""

    def read_arrays():
        from examples.local_datasets import open_dataset

        directory = get_dataset_directory(name)
        builder = open_dataset(str(directory) if directory.is_dir() else name)
        arrays = []
        for split in ("train", "test"):
            dataset = builder.as_dataset(split=split, as_supervised=True)
            arrays += shuffle_dataset(*next(dataset.batch(10**6).as_numpy_iterator()))
        return arrays

    x, y, test_x, test_y = load_or_compute_arrays(get_cache_name(name), read_arrays)
    mean, stddev = np.float32(x[:5000].mean()), np.float32(x[:5000].std())
    return ((x - mean) / stddev, y), ((test_x - mean) / stddev, test_y)


def shuffle_dataset(x: np.ndarray, y: np.ndarray) -> Dataset:
    permutation = np.random.default_rng(0).permutation(len(x))
    return x[permutation], y[permutation]


def split_dataset(dataset: Dataset, *sizes: int) -> list[Dataset]:
    """Returns consecutive splits, with `sizes` scaled down if `dataset` is smaller."""
    offsets = np.cumsum(sizes) * min(len(dataset[0]), sum(sizes)) // sum(sizes)
    return list(zip(*(np.split(array, offsets)[:-1] for array in dataset), strict=True))


def truncate_splits(splits: list[Dataset], *sizes: int | None) -> list[Dataset]:
    """Keeps the first `sizes[i]` examples of split i, or all of them for None."""
    return [(x[:size], y[:size]) for (x, y), size in zip(splits, sizes, strict=True)]


def load_diamonds() -> Dataset:
    """Loads ggplot2's diamonds from plotnine. The target is the log price."""
    import pandas as pd
    from plotnine.data import diamonds as table

    # Drops a few rows with invalid dimensions, which would dominate a squared error.
    table = table[table[["x", "y", "z"]].apply(lambda s: s.between(2, 11)).all(axis=1)]
    x = pd.get_dummies(table.drop(columns="price")).to_numpy("float32")
    y = np.log(table[["price"]].to_numpy("float32"))
    return shuffle_dataset((x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std())


def load_digits() -> Dataset:
    from sklearn import datasets

    x, y = datasets.load_digits(return_X_y=True)
    return shuffle_dataset((x / 8 - 1).astype("float32"), y)


def generate_imbalanced_labels(example_count: int = 212_000) -> Dataset:
    """Generates six normal features, and binary labels that are about 1% positive."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((example_count, 6), "float32")
    y = rng.random((example_count, 1)) < 1 / (1 + np.exp(5 - x[:, :1]))
    return x, y.astype("float32")


def generate_curve_splits(train_size: int, repeat_count: int) -> list[Dataset]:
    """Samples sin(3x) + x / 2 on [-2, 2], without noise.

    The train split repeats a grid of `train_size` points `repeat_count` times, so
    one unshuffled epoch is that many full-batch steps. The validation and test
    splits are 1,024 uniform random points each.
    """
    train_x = np.tile(np.linspace(-2, 2, train_size), repeat_count)
    held_out_x = np.random.default_rng(0).uniform(-2, 2, (2, 1024))
    inputs = [x[:, None].astype("float32") for x in (train_x, *held_out_x)]
    return [(x, np.sin(3 * x) + x / 2) for x in inputs]


def generate_ratings(
    id_count: int, example_count: int = 300_000, rank: int = 4
) -> Dataset:
    """Generates Zipf-distributed (user, item) pairs, and noisy low-rank ratings."""
    rng = np.random.default_rng(0)
    frequencies = rng.permutation(1 / np.arange(10, id_count + 10))
    pairs = rng.choice(id_count, (example_count, 2), p=frequencies / frequencies.sum())
    factors = rng.normal(size=(2, id_count, rank))
    biases = rng.normal(size=(2, id_count))
    users, items = pairs.T
    y = (factors[0, users] * factors[1, items]).sum(1) / rank**0.5
    y += (biases[0, users] + biases[1, items] + rng.normal(size=example_count)) / 2
    return pairs.astype("int32"), y[:, None].astype("float32")
