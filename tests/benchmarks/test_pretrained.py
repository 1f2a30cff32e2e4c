"""The wrappers of KerasHub's backbones, on tiny random models."""

import numpy as np
import pytest
from keras import ops

from benchmarks import pretrained
from tests.support import torch_only

pytestmark = torch_only


@pytest.fixture(autouse=True)
def tiny_presets(monkeypatch):
    from keras_hub import models

    def from_preset(preset, **kwargs):
        backbone = models.GPT2Backbone if "gpt2" in preset else models.BertBackbone
        return backbone(10, 1, 2, 8, 16, **kwargs)

    monkeypatch.setattr(models.Backbone, "from_preset", from_preset)


def compute_logits(model, token_ids):
    return ops.convert_to_numpy(model(np.array([token_ids]), training=True))[0]


def test_minilm_masks_padding_and_has_no_dropout():
    unpadded, padded = (pretrained.load_minilm((length,), 2) for length in (2, 4))
    padded.set_weights(unpadded.get_weights())
    np.testing.assert_allclose(
        compute_logits(padded, [3, 4, 0, 0]), compute_logits(unpadded, [3, 4]), 1e-5
    )
    assert not any("pooled" in v.path for v in padded.trainable_variables)


def test_lora_trains_only_query_and_value_adapters_and_head():
    model = pretrained.load_minilm((4,), 2, lora_rank=8)
    *adapters, kernel, bias = model.trainable_variables
    assert [variable.path.split("/")[-2:] for variable in adapters] == [
        [layer, f"lora_kernel_{factor}"]
        for layer in ("query", "value")
        for factor in "ab"
    ]
    assert (kernel.shape, bias.shape) == ((8, 2), (2,))


def test_gpt2_is_causal_and_has_no_dropout():
    model = pretrained.load_gpt2((3,), 10)
    logits, other = (compute_logits(model, ids) for ids in ([1, 0, 2], [1, 0, 5]))
    assert logits.shape == (3, 10)
    np.testing.assert_array_equal(logits[:2], other[:2])
    assert (logits[2] != other[2]).all()
