"""The layout of each Keras layer's variables, and of KerasHub's model families."""

import keras
import pytest
from keras import layers

from keras_taso.god.layout import infer_layouts
from tests.support import framework, torch_only

pytestmark = torch_only


def describe_variables(variables):
    """Returns "vector", or the matrix's shape with "table" or its stack size."""
    descriptions = []
    for layout in infer_layouts(variables):
        (rows, columns), count = layout.matrix_shape, layout.stack_size
        stack = f"{count} of " if count > 1 else "table " * layout.is_table
        matrix = f"{stack}{rows // count}x{columns}"
        descriptions.append(matrix if layout.is_matrix else "vector")
    return descriptions


def enable_lora(layer, input_shape):
    layer.build(input_shape)
    layer.enable_lora(2)
    return layer


SEQUENCE, IMAGE, VOLUME = (9, 32), (9, 9, 32), (5, 5, 5, 32)
# The layer, its input's shape, and its trainable variables but for the vectors.
LAYERS = [
    (lambda: layers.Dense(4), SEQUENCE, ["32x4"]),
    (
        lambda: layers.EinsumDense("abc,cde->abde", (9, 4, 6), bias_axes="de"),
        SEQUENCE,
        ["32x24"],
    ),
    (lambda: layers.Conv1D(4, 7), SEQUENCE, ["224x4"]),
    (lambda: layers.Conv2D(4, 3), IMAGE, ["288x4"]),
    (lambda: layers.Conv2D(1, 1), IMAGE, ["32x1"]),
    (lambda: layers.Conv3D(4, 2), VOLUME, ["256x4"]),
    (lambda: layers.Conv1DTranspose(4, 3), SEQUENCE, ["12x32"]),
    (lambda: layers.Conv2DTranspose(4, 3), IMAGE, ["36x32"]),
    (lambda: layers.Conv3DTranspose(4, 2), VOLUME, ["32x32"]),
    (lambda: layers.DepthwiseConv1D(3), SEQUENCE, ["3x32"]),
    (lambda: layers.DepthwiseConv2D(3), IMAGE, ["9x32"]),
    (lambda: layers.SeparableConv1D(4, 3), SEQUENCE, ["3x32", "32x4"]),
    (lambda: layers.SeparableConv2D(4, 3), IMAGE, ["9x32", "32x4"]),
    (lambda: layers.SimpleRNN(4), SEQUENCE, ["32x4", "4x4"]),
    (lambda: layers.GRU(4), SEQUENCE, ["32x12", "4x12"]),
    (lambda: layers.LSTM(4), SEQUENCE, ["32x16", "4x16"]),
    (lambda: layers.ConvLSTM1D(4, 3), IMAGE, ["96x16", "12x16"]),
    (lambda: layers.BatchNormalization(), SEQUENCE, []),
    (lambda: layers.LayerNormalization(axis=(1, 2)), SEQUENCE, []),
    (lambda: layers.GroupNormalization(4), SEQUENCE, []),
    (lambda: layers.RMSNormalization(), SEQUENCE, []),
    (lambda: layers.PReLU(shared_axes=1), SEQUENCE, ["1x32"]),
    (lambda: layers.Embedding(100, 8), (9,), ["table 100x8"]),
    (lambda: layers.Embedding(2, 8), (9,), ["2x8"]),
    (
        lambda: layers.ReversibleEmbedding(100, 8, tie_weights=False),
        (9,),
        ["table 100x8", "8x100"],
    ),
    (lambda: enable_lora(layers.Embedding(100, 8), None), (9,), ["table 100x2", "2x8"]),
    (lambda: enable_lora(layers.Dense(4), (1, 32)), (32,), ["32x2", "2x4"]),
    (lambda: layers.TorchModuleWrapper(framework.nn.Conv2d(9, 4, 3)), IMAGE, ["4x81"]),
    (
        lambda: layers.TorchModuleWrapper(framework.nn.Embedding(2**16, 2)),
        None,
        ["table 65536x2"],
    ),
]


@pytest.mark.parametrize(("build_layer", "input_shape", "expected"), LAYERS)
def test_keras_layers(build_layer, input_shape, expected):
    layer = build_layer()
    if not layer.built and input_shape:
        layer.build((None, *input_shape))
    descriptions = describe_variables(layer.trainable_weights)
    assert [x for x in descriptions if x != "vector"] == expected


@pytest.mark.parametrize(
    ("layer_class", "arguments", "expected"),
    [
        (layers.MultiHeadAttention, (4, 8), ["32x32"] * 4),
        (layers.MultiHeadAttention, (2, 64), ["32x128"] * 3 + ["128x32"]),
        (layers.GroupQueryAttention, (8, 4, 1), ["32x32", "32x8", "32x8", "32x32"]),
    ],
)
def test_attention_layers(layer_class, arguments, expected):
    layer, inputs = layer_class(*arguments), keras.Input(SEQUENCE)
    layer(inputs, inputs)
    descriptions = describe_variables(layer.weights)
    assert descriptions[::2] == expected
    assert descriptions[1::2] == ["vector"] * 4


SIZES = {
    "vocabulary_size": 100,
    "num_layers": 1,
    "hidden_dim": 32,
    "intermediate_dim": 48,
}
HEADS = {"num_query_heads": 4, "num_key_value_heads": 2}
UNTIED = ["table 100x32", "32x100"]
ATTENTION = ["32x32", "32x16", "32x16", "32x32"]


@pytest.mark.parametrize(
    ("family", "arguments", "expected"),
    [
        ("Llama", {}, [*UNTIED, *ATTENTION, "32x48", "32x48", "48x32"]),
        ("Mistral", {}, [*UNTIED, *ATTENTION, "32x48", "32x48", "48x32"]),
        ("Phi3", {}, [*UNTIED, *ATTENTION, "32x48", "32x48", "48x32"]),
        (
            "Gemma",
            {"head_dim": 8},
            [
                "table 100x32",
                "4 of 32x8",
                "2 of 32x8",
                "2 of 32x8",
                "32x32",
                "32x24",
                "32x24",
                "24x32",
            ],
        ),
        (
            "Mixtral",
            {"num_experts": 3},
            [*UNTIED, *ATTENTION, "32x3", "3 of 32x48", "3 of 32x48", "3 of 48x32"],
        ),
        ("Llama", {"lora_rank": 2}, ["128x2", "2x8", "64x2", "2x8"]),
    ],
)
def test_keras_hub_families(family, arguments, expected):
    import keras_hub

    arguments = SIZES | HEADS | arguments
    lora_rank = arguments.pop("lora_rank", None)
    backbone = getattr(keras_hub.models, f"{family}Backbone")(**arguments)
    if lora_rank:
        backbone.enable_lora(lora_rank)
    descriptions = describe_variables(backbone.trainable_weights)
    assert [x for x in descriptions if x != "vector"] == expected
