"""Reruns the GOD paper's parity and auto-encoding experiments. Needs JAX.

The networks are so small that `fit()`'s per-step overhead would dominate, so an
epoch is one compiled loop over `stateless_apply`.
"""

import argparse
import itertools
from dataclasses import astuple, dataclass

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pandas as pd
from keras import optimizers
from matplotlib.figure import Figure
from tqdm import tqdm

from benchmarks import god_paper_data, reporting, runner
from benchmarks.data import get_output_directory
from benchmarks.rprop import Rprop
from keras_taso import GOD

TARGET_ERROR = 1e-3


@dataclass(frozen=True)
class Variant:
    """The settings that the paper does not specify."""

    output_activation: str = "tanh"
    loss_reduction: str = "sum"

    def __str__(self):
        return "{} outputs, {}".format(*astuple(self))


VARIANTS = [
    Variant(),
    Variant(loss_reduction="mean"),
    Variant(output_activation="linear"),
]


def build_methods(sgd_rate):
    """Maps names to (optimizer factory, steps per epoch). None means batch size 1."""
    return {
        "GOD": (lambda: GOD(initial_radius="paper"), 10),
        "SGD": (lambda: optimizers.SGD(sgd_rate), None),
        "momentum": (lambda: optimizers.SGD(1e-3, momentum=0.5), 10),
        "Rprop": (Rprop, 1),
        "Adam": (lambda: optimizers.Adam(), 10),
        "Adam, 1e-2": (lambda: optimizers.Adam(1e-2), 10),
        "GOD, auto radius": (lambda: GOD(rule="sign"), 10),
        "GOD(), the scaled rule": (GOD, 10),
    }


def initialize_weights(layer_sizes, rng):
    """Samples kernels and biases uniformly from ±1 / sqrt(fan_in)."""
    return [
        keras.Variable(rng.uniform(-1, 1, shape) / fan_in**0.5, dtype="float32")
        for fan_in, units in itertools.pairwise(layer_sizes)
        for shape in ((fan_in, units), (units,))
    ]


def compute_squared_errors(weights, x, y, variant):
    outputs = jnp.tanh(x @ weights[0] + weights[1]) @ weights[2] + weights[3]
    if variant.output_activation == "tanh":
        outputs = jnp.tanh(outputs)
    return jnp.square(outputs - y)


def train_and_evaluate(
    generate_splits, hidden_units, method, variant, seed, max_epochs
):
    """Trains until `TARGET_ERROR` or `max_epochs`, and records each epoch's MSE."""
    keras.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)
    (x, y), held_out = generate_splits(rng)
    weights = initialize_weights((x.shape[1], hidden_units, y.shape[1]), rng)
    build_optimizer, steps_per_epoch = method
    optimizer = build_optimizer()
    optimizer.build(weights)
    steps_per_epoch = steps_per_epoch or len(x)

    def train_step(state, indices):
        def compute_loss(weights):
            errors = compute_squared_errors(
                weights, inputs[indices], targets[indices], variant
            )
            divisor = len(indices) if variant.loss_reduction == "mean" else 1
            return errors.sum() / 2 / divisor

        loss, gradients = jax.value_and_grad(compute_loss)(state[0])
        return optimizer.stateless_apply(state[1], gradients, state[0]), loss

    @jax.jit
    def train_epoch(state, permutation):
        state, losses = jax.lax.scan(train_step, state, permutation)
        error = compute_squared_errors(state[0], x, y, variant).mean()
        return state, losses.sum(), error

    inputs, targets, errors = jnp.array(x), jnp.array(y), []
    state = ([w.value for w in weights], [v.value for v in optimizer.variables])
    while len(errors) < max_epochs and not (errors and not errors[-1] > TARGET_ERROR):
        permutation = rng.permutation(len(x))[: len(x) - len(x) % steps_per_epoch]
        state, loss, error = train_epoch(
            state, permutation.reshape(steps_per_epoch, -1)
        )
        errors.append(float(error))
        if isinstance(optimizer, GOD):
            for variable, value in zip(optimizer.variables, state[1], strict=True):
                variable.assign(value)
            optimizer.end_epoch(loss)
            state = (state[0], [v.value for v in optimizer.variables])
    validation = float(compute_squared_errors(state[0], *held_out, variant).mean())
    return {"errors": errors, "validation": validation}


def run_study(name, problems, sgd_rate, variants, args):
    """`problems` maps (hidden units, dependent percent) to a data function."""
    rows, methods = [], build_methods(sgd_rate)
    runs = list(itertools.product(problems, variants, args.only, range(args.seeds)))
    for key, variant, method, seed in tqdm(runs, unit="run"):
        settings = (problems[key], key[0], methods[method], variant, seed, args.epochs)
        label = f"{key} {variant} {method} epochs={args.epochs} seed={seed}"
        result = runner.load_or_compute(
            name, label, lambda settings=settings: train_and_evaluate(*settings)
        )
        epochs, error = len(result["errors"]), result["errors"][-1]
        efficacy = epochs / args.epochs * error / TARGET_ERROR
        rows.append(
            result
            | {"hidden": key[0], "dependent": key[1], "task": str(variant)}
            | {"method": method, "epochs": epochs, "error": error, "efficacy": efficacy}
        )
    return pd.DataFrame(rows)


def _format_mean(values):
    return f"{values.mean():.3g}"


def run_parity(args):
    data = god_paper_data.generate_parity()
    runs = run_study("parity", {(40, 0): lambda _: (data, data)}, 1e-2, VARIANTS, args)
    for column in ("error", "efficacy"):
        reporting.print_table(
            f"Parity: {column}", reporting.pivot_runs(runs, column, _format_mean)
        )
    figure = Figure((7, 4), layout="constrained")
    ax = figure.subplots()
    first_seed_runs = runs[runs["task"] == str(Variant())].drop_duplicates("method")
    for run in first_seed_runs.itertuples():
        ax.semilogy(run.errors, label=run.method, linewidth=1)
    ax.set(xlabel="epoch", ylabel="mean squared error", title="Parity, first seed")
    figure.legend(loc="outside right center")
    figure.savefig(get_output_directory() / "parity.png")


def run_autoencoding(args):
    def create_generator(dependent):
        def generate_splits(rng):
            train, held_out = np.split(
                god_paper_data.generate_correlated_signs(dependent, rng), [750]
            )
            return (train, train), (held_out, held_out)

        return generate_splits

    problems = {
        (h, d): create_generator(d) for h in (70, 80, 90) for d in args.dependent
    }
    runs = run_study("autoencoding", problems, 1e-3, VARIANTS[:1], args)
    runs["task"] = [f"{r.hidden} units, {r.dependent}%" for r in runs.itertuples()]
    for column in ("efficacy", "validation"):
        reporting.print_table(
            f"Auto-encoding: {column}",
            reporting.pivot_runs(runs, column, _format_mean).T,
        )
    figure = Figure((11, 3.6), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    for ax, (hidden, size_runs) in zip(axes, runs.groupby("hidden"), strict=True):
        means = size_runs.pivot_table("efficacy", "dependent", "method")[args.only]
        ax.semilogy(means, marker="o", label=list(means))
        ax.axhline(1, color="grey", linewidth=0.5)
        ax.set(title=f"{hidden} hidden units", xlabel="dependent variables, %")
    axes[0].set_ylabel("efficacy (under 1: solved)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(get_output_directory() / "autoencoding.png")


def main(argv=None):
    problems = {"parity": run_parity, "autoencoding": run_autoencoding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=problems)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3000)
    parser.add_argument("--dependent", nargs="+", type=int, default=[20, 50, 80])
    parser.add_argument(
        "--only", nargs="+", choices=build_methods(1), default=list(build_methods(1))
    )
    args = parser.parse_args(argv)
    if keras.backend.backend() != "jax":
        parser.error("set KERAS_BACKEND=jax")
    problems[args.problem](args)


if __name__ == "__main__":
    main()
