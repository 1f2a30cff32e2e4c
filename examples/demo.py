"""Trains on scikit-learn's digits with TASO, GOD and Adam, plots, and reloads."""

import argparse
from pathlib import Path

import keras
import numpy as np
from local_datasets import prepare_builder
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from train_images import load_batches, train_model

IMAGE_SIZE, BATCH_SIZE = 8, 32
RECIPE_LABELS = {
    "god": "GOD with late TASO",
    "adam": "Adam with late TASO",
    "taso": "SGD with TASO",
}


def prepare_digits():
    data = load_digits()
    images, labels = (data.images[..., None] * 15).astype("uint8"), data.target
    is_test = np.arange(len(labels)) % 4 == 0
    return prepare_builder(
        {
            "train": (images[~is_test], labels[~is_test]),
            "test": (images[is_test], labels[is_test]),
        }
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--output", type=Path, default=Path("output"))
    args = parser.parse_args(argv)
    args.output.mkdir(parents=True, exist_ok=True)

    builder = prepare_digits()
    figure = Figure(layout="constrained")
    ax = figure.subplots()
    models = {}
    for recipe, label in RECIPE_LABELS.items():
        keras.utils.set_random_seed(0)
        models[recipe] = train_model(
            builder, recipe, args.epochs, IMAGE_SIZE, BATCH_SIZE, 0
        )
        history = models[recipe].history.history
        print(f"{label:26} test accuracy {history['val_accuracy'][-1]:.1%}")
        ax.semilogy(range(1, args.epochs + 1), history["val_loss"], label=label)
    ax.set(xlabel="epoch", ylabel="test loss", title="Digits, one seed")
    ax.legend()
    figure.savefig(args.output / "demo.png")
    print(f"Saved the plot to {args.output / 'demo.png'}")

    models["god"].save(args.output / "demo.keras")
    reloaded = keras.saving.load_model(args.output / "demo.keras")
    _, accuracy = reloaded.evaluate(
        load_batches(builder, "test", IMAGE_SIZE, BATCH_SIZE), verbose=0
    )
    step = int(reloaded.optimizer.iterations)
    print(
        f"Reloaded {RECIPE_LABELS['god']} at step {step}: test accuracy {accuracy:.1%}"
    )


if __name__ == "__main__":
    main()
