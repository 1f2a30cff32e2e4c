"""The image classification example, on small generated datasets."""

import numpy as np
import pytest

from tests.examples.support import save_image, write_idx_dataset
from tests.support import requires_backend

pytestmark = requires_backend("tensorflow")


def test_rejects_invalid_batch_size(capsys):
    import train_images

    with pytest.raises(SystemExit):
        train_images.main(["unread", "--batch-size", "0"])
    assert "--batch-size must be at least 1, received 0" in capsys.readouterr().err


def test_trains_on_idx_directory(tmp_path, capsys):
    import train_images

    options = ["--optimizer", "god", "--size", "8", "--batch-size", "4"]
    train_images.main([write_idx_dataset(tmp_path / "idx"), *options])
    assert "accuracy: 100.00%" in capsys.readouterr().out


def test_trains_on_tfds_dataset(capsys):
    import tensorflow_datasets as tfds
    import train_images

    class TwoIntensities(tfds.core.GeneratorBasedBuilder):
        """Registered under its name, with images of varying size and one split."""

        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(num_classes=2)
            features = tfds.features.FeaturesDict(
                {"x": tfds.features.Image(), "y": label}
            )
            return tfds.core.DatasetInfo(
                builder=self, features=features, supervised_keys=("x", "y")
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for i in range(60):
                yield i, {"x": np.full((8 + i, 9, 3), i % 2 * 200, "uint8"), "y": i % 2}

    train_images.main(["two_intensities", "--size", "8", "--batch-size", "4"])
    assert "accuracy: 100.00%" in capsys.readouterr().out


@pytest.mark.parametrize("byte_count", [0, 44])
def test_error_names_truncated_image(tmp_path, capsys, byte_count):
    import train_images

    path = tmp_path / "train/a/0.png"
    save_image(path, 7)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(SystemExit):
        train_images.main([str(tmp_path)])
    assert f"Cannot read {path}: " in capsys.readouterr().err
