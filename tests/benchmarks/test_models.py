"""The benchmarks' models."""

import keras
import numpy as np
import pytest

from benchmarks import (
    models,
    thesis,
)
from tests.support import (
    torch_only,
)


@torch_only
@pytest.mark.parametrize(
    ("network", "convolution_count", "parameter_millions"),
    [("vgg19", 16, 20.0), ("resnet18", 20, 11.2)],
)
def test_parameter_and_layer_counts(network, convolution_count, parameter_millions):
    model = thesis.MODEL_BUILDERS[network]((32, 32, 3), 10)
    assert (
        sum(isinstance(x, keras.layers.Conv2D) for x in model.layers)
        == convolution_count
    )
    assert model.count_params() / 1e6 == pytest.approx(parameter_millions, abs=0.05)
    quarter = thesis.MODEL_BUILDERS[network]((32, 32, 3), 10, width_multiplier=0.25)
    assert quarter.count_params() / 1e6 == pytest.approx(
        parameter_millions / 16, rel=0.03
    )


@torch_only
def test_random_padded_crop_translates_images_independently():
    images = np.zeros((900, 9, 11, 2), "float32")
    images[:, 4, 5] = 1, 2
    crop = models.RandomPaddedCrop()
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(crop(images)), images)
    shifted = keras.ops.convert_to_numpy(crop(images, training=True))
    assert (shifted.sum((1, 2)) == (1, 2)).all()
    visited_pixels = {tuple(index) for index in np.argwhere(shifted.any((0, 3)))}
    assert visited_pixels == {
        (4 + i, 5 + j) for i in range(-4, 5) for j in range(-4, 5)
    }
