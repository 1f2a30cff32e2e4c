"""Pretrained models, with their weights from the Hugging Face hub."""

import keras
from huggingface_hub import hf_hub_download
from keras import layers, ops
from safetensors.numpy import load_file

from benchmarks.models import build_truncated_resnet18

RESNET18 = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2, GPT2 = "distilbert/distilgpt2", "openai-community/gpt2"


def load_resnet18(input_shape, class_count):
    """Loads ResNet-18 without its last stage, under a new classifier head."""
    model = build_truncated_resnet18(input_shape, class_count)
    checkpoint = load_file(hf_hub_download(RESNET18, "model.safetensors"))
    for layer in model.layers:
        prefix = layer.name.replace("_", ".")
        if isinstance(layer, layers.Conv2D):
            layer.set_weights([checkpoint[f"{prefix}.weight"].transpose(2, 3, 1, 0)])
        elif isinstance(layer, layers.BatchNormalization):
            names = ("weight", "bias", "running_mean", "running_var")
            layer.set_weights([checkpoint[f"{prefix}.{name}"] for name in names])
    return model


def compute_resnet18_embeddings(images):
    """Returns the features that `load_resnet18`'s head receives, at unit L2 norm."""
    model = load_resnet18(images.shape[1:], 1)
    encoder = keras.Model(model.input, model.layers[-1].input)
    return keras.utils.normalize(encoder.predict(images, batch_size=200, verbose=0))


def _load_backbone(model_name):
    # Imported here because it takes seconds, and most tasks do not need it.
    import keras_hub

    return keras_hub.models.Backbone.from_preset(f"hf://{model_name}", dropout=0.0)


def load_minilm(input_shape, class_count, lora_rank=None):
    """Loads MiniLM with a new head on the first token. Token id 0 is padding.

    With `lora_rank`, only the head and the query and value adapters are trainable.
    """
    backbone = _load_backbone(MINILM)
    if lora_rank:
        backbone.enable_lora(lora_rank)
        # KerasHub leaves the biases of the adapted layers trainable.
        for variable in backbone.trainable_variables:
            variable.trainable = "lora" in variable.name
    # The head bypasses the pooler, which therefore has no gradient.
    backbone.pooled_dense.trainable = False
    token_ids = keras.Input(input_shape, dtype="int32")
    inputs = {
        "token_ids": token_ids,
        "segment_ids": ops.zeros_like(token_ids),
        "padding_mask": token_ids > 0,
    }
    first_token = backbone(inputs)["sequence_output"][:, 0]
    return keras.Model(token_ids, layers.Dense(class_count)(first_token))


def load_gpt2(input_shape, _vocabulary_size, model_name=DISTILGPT2):
    """Loads GPT-2 with its tied output embedding, for sequences without padding."""
    backbone = _load_backbone(model_name)
    token_ids = keras.Input(input_shape, dtype="int32")
    inputs = {"token_ids": token_ids, "padding_mask": ops.ones_like(token_ids)}
    logits = backbone.token_embedding(backbone(inputs), reverse=True)
    return keras.Model(token_ids, logits)
