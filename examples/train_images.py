"""Trains a small convnet on a tensorflow-datasets image dataset, under XLA.

python examples/train_images.py cifar10 --optimizer taso
python examples/train_images.py /usr/share/datasets/fashion-mnist --optimizer god

A directory holds IDX files, or images at any depth under SPLIT/CLASS/. Transparent
pixels become mid-gray, and 16-bit, 32-bit and float images are rescaled to 8 bits.
A warning lists the files that are skipped.
"""

import argparse

import keras
import tensorflow as tf
from keras import layers
from local_datasets import open_dataset

from keras_taso import GOD, TASO, GODCallback, TASOCallback

# Each factory returns (optimizer, callbacks).
RECIPES = {
    "taso": lambda: (keras.optimizers.SGD(TASO(0.05), momentum=0.9), [TASOCallback()]),
    "god": lambda: (GOD(TASO.late(1.0)), [TASOCallback()]),
    "plain-god": lambda: (GOD(), [GODCallback()]),
    "adam": lambda: (keras.optimizers.Adam(TASO.late(0.003)), [TASOCallback()]),
}


def load_batches(builder, split, image_size, batch_size, shuffle=False):
    data = builder.as_dataset(split=split, as_supervised=True)
    data = data.map(
        lambda x, y: (tf.image.resize(x, (image_size, image_size)) / 255, y)
    ).cache()
    if shuffle:
        data = data.shuffle(10_000)
    return data.batch(batch_size).prefetch(tf.data.AUTOTUNE)


def build_convnet(input_shape, class_count):
    model = keras.Sequential([keras.Input(input_shape)])
    for filters, strides in [(16, 1), (32, 2), (64, 2)]:
        model.add(layers.Conv2D(filters, 3, strides, "same", use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.Flatten())
    model.add(layers.Dense(class_count))
    return model


def train_model(builder, recipe, epochs, image_size, batch_size, verbose="auto"):
    """Returns the trained model. Its history has each epoch's held-out metrics."""
    held_out = [s for s in ("validation", "test") if s in builder.info.splits]
    splits = ("train", held_out[0]) if held_out else ("train[:90%]", "train[90%:]")
    train_data = load_batches(builder, splits[0], image_size, batch_size, shuffle=True)
    class_count = builder.info.features[builder.info.supervised_keys[1]].num_classes
    model = build_convnet(train_data.element_spec[0].shape[1:], class_count)

    optimizer, callbacks = RECIPES[recipe]()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], jit_compile=True)
    model.fit(
        train_data,
        validation_data=load_batches(builder, splits[1], image_size, batch_size),
        epochs=epochs,
        callbacks=callbacks,
        shuffle=False,
        verbose=verbose,
    )
    return model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "dataset", help="a tfds name, or a directory of IDX files or SPLIT/CLASS/images"
    )
    parser.add_argument("--optimizer", choices=RECIPES, default="god")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--size", type=int, default=28, help="resized image side")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    for name in ("epochs", "size", "batch_size"):
        if (value := getattr(args, name)) < 1:
            parser.error(
                f"--{name.replace('_', '-')} must be at least 1, received {value}"
            )

    keras.utils.set_random_seed(args.seed)
    try:
        builder = open_dataset(args.dataset, args.size)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    model = train_model(
        builder, args.optimizer, args.epochs, args.size, args.batch_size
    )
    print(f"Held-out accuracy: {model.history.history['val_accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
