"""The models of the benchmarks. Classifiers return logits."""

import keras
from keras import layers, ops


def build_mlp(input_shape, output_count, hidden_widths=(256, 128)):
    hidden = [layers.Dense(width, "relu") for width in hidden_widths]
    inputs, head = keras.Input(input_shape), layers.Dense(output_count)
    return keras.Sequential([inputs, layers.Flatten(), *hidden, head])


def _apply_conv_bn(x, filters, kernel_size=3, strides=1, pad=None, names=(None, None)):
    """Applies convolution and batch norm, with torch's padding and defaults."""
    pad = kernel_size // 2 if pad is None else pad
    is_same_padding = strides == 1 and pad == kernel_size // 2
    if pad and not is_same_padding:
        x = layers.ZeroPadding2D(pad)(x)
    padding = "same" if is_same_padding else "valid"
    x = layers.Conv2D(
        filters, kernel_size, strides, padding, use_bias=False, name=names[0]
    )(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=names[1])(x)


def _add_classifier_head(inputs, features, class_count):
    return keras.Model(inputs, layers.Dense(class_count)(layers.Flatten()(features)))


def build_convnet(input_shape, class_count):
    x = inputs = keras.Input(input_shape)
    for filters in (16, 32, 64):
        x = ops.relu(_apply_conv_bn(x, filters, strides=2))
    return _add_classifier_head(inputs, x, class_count)


def build_lenet5(input_shape, class_count, width_multiplier=1.0):
    x = inputs = keras.Input(input_shape)
    for filters, pad in ((6, 2), (16, 0)):
        x = layers.MaxPool2D()(
            ops.relu(_apply_conv_bn(x, round(filters * width_multiplier), 5, pad=pad))
        )
    return _add_classifier_head(
        inputs, layers.Dense(120, "relu")(layers.Flatten()(x)), class_count
    )


def build_vgg19(input_shape, class_count, width_multiplier=1.0):
    x = inputs = keras.Input(input_shape)
    for filters, depth in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
        for _ in range(depth):
            x = ops.relu(_apply_conv_bn(x, round(filters * width_multiplier)))
        x = layers.MaxPool2D(padding="same")(x)
    return _add_classifier_head(inputs, x, class_count)


def _apply_residual_stages(x, stage_count, width_multiplier=1.0):
    """Applies ResNet-18's stages, with layers named as in torchvision and timm."""
    for stage in range(1, stage_count + 1):
        for block in (0, 1):
            filters = round(32 * 2**stage * width_multiplier)
            strides = 2 if stage > 1 and not block else 1
            prefix, shortcut = f"layer{stage}_{block}_", x
            names = [(f"{prefix}conv{i}", f"{prefix}bn{i}") for i in (1, 2)]
            x = ops.relu(_apply_conv_bn(x, filters, 3, strides, names=names[0]))
            x = _apply_conv_bn(x, filters, names=names[1])
            if strides > 1:
                names = (f"{prefix}downsample_0", f"{prefix}downsample_1")
                shortcut = _apply_conv_bn(shortcut, filters, 1, strides, names=names)
            x = ops.relu(x + shortcut)
    return layers.GlobalAveragePooling2D()(x)


def build_resnet18(input_shape, class_count, width_multiplier=1.0):
    inputs = keras.Input(input_shape)
    stem = ops.relu(_apply_conv_bn(inputs, round(64 * width_multiplier)))
    return _add_classifier_head(
        inputs, _apply_residual_stages(stem, 4, width_multiplier), class_count
    )


def build_truncated_resnet18(input_shape, class_count):
    """Builds ImageNet's ResNet-18 without stage 4, whose output is 1x1 on CIFAR."""
    inputs = keras.Input(input_shape)
    x = ops.relu(_apply_conv_bn(inputs, 64, 7, 2, names=("conv1", "bn1")))
    x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(x))
    return _add_classifier_head(inputs, _apply_residual_stages(x, 3), class_count)


class AddPositionEmbedding(layers.Layer):
    def build(self, input_shape):
        self.positions = self.add_weight(input_shape[1:], "uniform")

    def call(self, x):
        return x + self.positions


def build_transformer(
    input_shape,
    vocabulary_size,
    width=48,
    depth=2,
    head_count=2,
    activation="relu",
    has_positions=True,
):
    inputs = keras.Input(input_shape, dtype="int32")
    x = layers.Embedding(vocabulary_size, width)(inputs)
    x = AddPositionEmbedding()(x) if has_positions else x
    for _ in range(depth):
        y = layers.LayerNormalization(epsilon=1e-5)(x)
        x += layers.MultiHeadAttention(head_count, width // head_count)(
            y, y, use_causal_mask=True
        )
        y = layers.Dense(4 * width, activation)(
            layers.LayerNormalization(epsilon=1e-5)(x)
        )
        x += layers.Dense(width)(y)
    logits = layers.Dense(vocabulary_size)(layers.LayerNormalization(epsilon=1e-5)(x))
    return keras.Model(inputs, logits)


def build_lstm(input_shape, vocabulary_size, width=96):
    embedding = layers.Embedding(vocabulary_size, 32)
    hidden = layers.LSTM(width, return_sequences=True)
    inputs = keras.Input(input_shape, dtype="int32")
    return keras.Sequential([inputs, embedding, hidden, layers.Dense(vocabulary_size)])


def build_recommender(_input_shape, _output_count, id_count, width=16):
    """Builds matrix factorization with biases. All of its weights are embeddings."""
    pairs = keras.Input((2,), dtype="int32")
    users, items = (layers.Embedding(id_count, width)(pairs[:, i]) for i in (0, 1))
    biases = [layers.Embedding(id_count, 1, "zeros")(pairs[:, i]) for i in (0, 1)]
    return keras.Model(pairs, ops.sum(users * items, 1, True) + biases[0] + biases[1])


class RandomPaddedCrop(layers.Layer):
    """Translates each training image by up to `PADDING` pixels, with zero fill.

    Keras's `RandomTranslation` would disable XLA compilation of the whole model.
    """

    PADDING = 4

    def __init__(self):
        super().__init__()
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, images, training=False):
        if not training:
            return images
        padded = ops.pad(images, [(0, 0), *[(self.PADDING, self.PADDING)] * 2, (0, 0)])
        batch_size, height, width, channels = ops.shape(padded)
        row_offsets, column_offsets = (
            keras.random.randint(
                (batch_size, 1, 1), 0, 2 * self.PADDING + 1, seed=self.seed_generator
            )
            for _ in range(2)
        )
        row_offsets += height * ops.arange(batch_size)[:, None, None]
        rows = row_offsets + ops.arange(images.shape[1])[:, None]
        pixel_indices = rows * width + column_offsets + ops.arange(images.shape[2])
        return ops.take(ops.reshape(padded, (-1, channels)), pixel_indices, axis=0)


def add_augmentation(model):
    """Prepends the thesis's random padded crops and horizontal flips to `model`."""
    inputs, flip = keras.Input(model.input_shape[1:]), layers.RandomFlip("horizontal")
    return keras.Sequential([inputs, RandomPaddedCrop(), flip, model])
