"""Reproduces a table of the TASO thesis, and prints it with the published results."""

import argparse
import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
from keras import optimizers

from benchmarks import data, models, reporting, runner
from benchmarks.runner import Method
from benchmarks.tasks import Task
from keras_taso import GOD, TASO

MODEL_BUILDERS = {
    "lenet5": models.build_lenet5,
    "vgg19": models.build_vgg19,
    "resnet18": models.build_resnet18,
}
CLASS_COUNTS = {"mnist": 10, "fashion_mnist": 10, "cifar10": 10, "cifar100": 100}


def create_taso_method(name, **kwargs):
    def build_optimizer(rate, _):
        return optimizers.SGD(TASO(rate, **kwargs), momentum=0.9)

    return Method(name, build_optimizer, 0.05)


# The thesis's hyperparameters, with torch's defaults where Keras's differ.
METHODS = [
    Method("SGD", lambda rate, _: optimizers.SGD(rate, momentum=0.9), 0.05),
    Method(
        "AMSGrad",
        lambda rate, _: optimizers.Adam(rate, 0.9, 0.99, 1e-8, amsgrad=True),
        5e-4,
    ),
    Method("RMSProp", lambda rate, _: optimizers.RMSprop(rate, 0.99, 0.0, 1e-16), 5e-4),
    Method("Adagrad", lambda rate, _: optimizers.Adagrad(rate, 0.0, 1e-20), 0.05),
    create_taso_method("TASO"),
    Method("GOD", lambda rate, _: GOD(TASO.late(rate))),
]
ALPHA_BETA_GRID = [
    create_taso_method(f"TASO alpha={alpha} beta={beta}", alpha=alpha, beta=beta)
    for alpha, beta in itertools.product((10, 25, 50), (0.3, 0.5, 0.7))
]
LEARNING_RATES = {
    "SGD": (2.0, 1.0, 0.5, 0.25, 0.05, 0.01, 0.001),
    "AMSGrad": (5e-3, 1e-3, 5e-4, 3e-4, 1e-4, 5e-5),
    "RMSProp": (1e-2, 5e-3, 1e-3, 5e-4, 3e-4, 1e-4),
    "Adagrad": (0.1, 0.05, 0.01, 0.0075, 0.005),
}
LEARNING_RATE_GRID = [
    replace(method, name=f"{method.name} {rate:g}", learning_rate=rate)
    for method in METHODS
    for rate in LEARNING_RATES.get(method.name, ())
]

# Table name: (network, dataset, epochs, methods, published test accuracies).
TABLES = {
    "rates": ("vgg19", "cifar10", 100, LEARNING_RATE_GRID, ()),
    "6": (
        *("vgg19", "cifar10", 100, ALPHA_BETA_GRID),
        (90.96, 91.66, 91.97, 90.73, 91.61, 91.98, 90.85, 91.94, 91.95),
    ),
    "7": ("vgg19", "cifar10", 100, METHODS, (91.08, 91.33, 90.77, 89.40, 91.98)),
    "8": ("vgg19", "cifar10", 25, METHODS, (88.52, 88.56, 88.20, 86.10, 90.02)),
    "9": ("vgg19", "cifar100", 100, METHODS, (64.21, 61.46, 55.02, 1.33, 65.08)),
    "10": ("resnet18", "cifar10", 100, METHODS, (92.55, 92.36, 92.13, 19.03, 93.15)),
    "11": ("lenet5", "mnist", 100, METHODS, (99.08, 99.03, 99.10, 75.16, 99.09)),
}


def create_task(network: str, dataset: str, epochs: int, width: float) -> Task:
    """Uses the test split for validation too, since these runs tune nothing."""
    is_cifar = dataset.startswith("cifar")

    def build_model(input_shape, class_count):
        model = MODEL_BUILDERS[network](input_shape, class_count, width)
        return models.add_augmentation(model) if is_cifar else model

    def load_splits():
        train, test = data.load_images(dataset)
        return train, test, test

    name, batch_size = f"{network}-{dataset}", 128 if is_cifar else 1024
    name += f"-width={width:g}" * (width != 1)
    return Task(
        name,
        build_model,
        load_splits,
        CLASS_COUNTS[dataset],
        epochs,
        batch_size,
        validate_every_epoch=True,
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--network", choices=MODEL_BUILDERS)
    parser.add_argument("--dataset", choices=CLASS_COUNTS)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--width", type=float, default=1.0, help="filter multiplier")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=[m.name for m in METHODS])
    args = parser.parse_args(argv)

    network, dataset, epochs, methods, published = TABLES[args.table]
    task = create_task(
        args.network or network,
        args.dataset or dataset,
        args.epochs or epochs,
        args.width,
    )
    selected = [m for m in methods if not args.only or m.name.split()[0] in args.only]
    runs = runner.compare_methods([task], selected, args.seeds)
    groups = runs.groupby("method", sort=False)
    table = pd.DataFrame(
        {
            "last epoch": groups["test"].agg(reporting.format_mean),
            "best epoch of the mean curve": groups["curve"].agg(
                lambda curves: f"{np.mean(curves.tolist(), axis=0).max():.2f}"
            ),
            "last loss": groups["test_loss"].agg(reporting.format_mean),
        }
    )
    names = [method.name for method in methods]
    published_by_method = {
        name: f"{x:.2f}" for name, x in zip(names, published, strict=False)
    }
    column = f"published ({network}-{dataset}, {epochs} epochs)"
    table[column] = [published_by_method.get(name, "none") for name in table.index]
    reporting.print_table(
        f"Table {args.table}: {task.name}, {task.epochs} epochs", table
    )
    reporting.plot_validation_curves(runs, f"table-{args.table}")


if __name__ == "__main__":
    main()
