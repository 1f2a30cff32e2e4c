"""The fine-tuning example, on a tiny random model."""

import re

import keras
import pytest

from tests.support import torch_only

pytestmark = torch_only
TEXT = "the cat sat on the mat and " * 120


@pytest.fixture
def run_example(tmp_path, capsys):
    import finetune_text
    import keras_hub
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: index for index, word in enumerate(sorted(set(TEXT.split())))}
    backbone = keras_hub.models.GPT2Backbone(len(vocabulary), 1, 2, 16, 32, 0.0, 8)
    backbone.save_to_preset(tmp_path / "tiny")
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tiny/tokenizer.json"))
    (tmp_path / "text.txt").write_text(TEXT)

    def run_example(source=tmp_path / "text.txt"):
        keras.utils.set_random_seed(0)
        options = f"--preset {tmp_path}/tiny --output {tmp_path}/out --length 8"
        finetune_text.main(
            [str(source), *options.split(), "--epochs=3", "--save-every=9"]
        )
        return capsys.readouterr().out

    return run_example


def parse_losses(output):
    return [float(x) for x in re.findall(r"Held-out loss \w+: ([\d.]+)", output)]


def test_trains_and_resumes_mid_epoch(run_example, monkeypatch, tmp_path):
    uninterrupted = run_example()
    before, after = parse_losses(uninterrupted)
    assert after < before / 2
    assert float(re.search(r"([\d.]+) GB", uninterrupted)[1]) > 0.1

    fit = keras.Model.fit

    def interrupt_at_step_30(model, *args, **kwargs):
        if int(model.optimizer.iterations) == 30:
            raise KeyboardInterrupt
        return fit(model, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(keras.Model, "fit", interrupt_at_step_30)
        run_example()
    other = tmp_path / "other.txt"
    other.write_text(TEXT[: len(TEXT) // 2])
    assert run_example(other).count("Batch 0 of") == 2, "one from the interrupted run"
    resumed = run_example()
    assert "Batch 0 of" not in resumed
    assert parse_losses(resumed)[-1] == after


def test_reads_tfds_dataset(run_example):
    import tensorflow_datasets as tfds

    def build_dataset(builder, **_):
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices({"text": [TEXT]})

    with tfds.testing.mock_data(as_dataset_fn=build_dataset, policy="use_code"):
        before, after = parse_losses(run_example("tiny_shakespeare"))
    assert after < before / 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b" \n", "is empty"),
        (b"\xff", "cannot read"),
        (b"cat", "18 tokens"),
    ],
)
def test_error_names_invalid_file(run_example, tmp_path, capsys, content, message):
    path = tmp_path / "bad.txt"
    if content:
        path.write_bytes(content)
    with pytest.raises(SystemExit):
        run_example(path)
    assert re.search(f"bad.txt.*{message}|{message}.*bad.txt", capsys.readouterr().err)
