"""The two examples that train on scikit-learn's digits."""

import re

from tests.support import requires_backend

pytestmark = requires_backend("tensorflow")


def test_demo(tmp_path, capsys):
    import demo

    demo.main(["--epochs", "2"])
    scores = re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)
    assert len(scores) == 4
    assert min(map(float, scores)) > 70
    assert scores[-1] == scores[0]
    assert (tmp_path / "output/demo.png").stat().st_size


def test_training_aware(tmp_path, capsys):
    import training_aware

    training_aware.main()
    epochs, accuracy = re.search(
        r"(\d+) epochs.* ([\d.]+)%", capsys.readouterr().out
    ).groups()
    assert int(epochs) < 500
    assert float(accuracy) > 90
    assert (tmp_path / "output/training_aware.png").stat().st_size
