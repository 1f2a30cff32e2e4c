"""The two synthetic datasets of the GOD paper."""

import itertools

import numpy as np


def generate_parity():
    """Returns all of {-1, 1}^10. Target i is the parity of the first i + 1 inputs."""
    x = np.array(list(itertools.product((-1, 1), repeat=10)), "float32")
    is_odd = np.cumsum(x > 0, axis=1) % 2
    return x, (2 * is_odd - 1).astype("float32")


def generate_correlated_signs(
    dependent_count, rng, class_count=5, example_count=1000, feature_count=100
):
    """Returns the signs of features of which `dependent_count` depend on the others.

    Each class has its own linear mixing matrix and its own order of features.
    """
    classes, independent_count = [], feature_count - dependent_count
    for _ in range(class_count):
        shape = (example_count // class_count, independent_count)
        independent = rng.uniform(-1, 1, shape)
        mixing_matrix = rng.uniform(-1, 1, (independent_count, dependent_count))
        features = np.hstack([independent, independent @ mixing_matrix])
        classes.append(features[:, rng.permutation(feature_count)])
    return np.sign(rng.permutation(np.vstack(classes))).astype("float32")
