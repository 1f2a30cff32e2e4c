"""Fine-tunes distilgpt2 as the example does, with GOD and the baselines.

`make finetune` runs it. Each run uses a separate process.
"""

import argparse
import multiprocessing
import os
import time

import keras
import pandas as pd
from matplotlib.figure import Figure

from benchmarks import reporting, runner
from benchmarks.data import get_output_directory
from benchmarks.text_data import read_wikitext_file
from examples import finetune_text
from keras_taso import GOD, TASO

PRESET = "hf://distilbert/distilgpt2"
SEQUENCE_LENGTH, BATCH_SIZE, STEP_COUNT, HELD_OUT_SIZE = 32, 4, 50, 64


def build_god(schedule):
    return GOD(schedule, update_in_backward=True)


def build_adamw(schedule):
    return keras.optimizers.AdamW(schedule, weight_decay=0.0)


# Method name: (weight dtype, optimizer factory, candidate learning rates).
METHODS = {
    "GOD, bfloat16": ("bfloat16", build_god, [1.0]),
    "GOD": ("float32", build_god, [1.0]),
    "AdamW": ("float32", build_adamw, [1e-5, 3e-5, 1e-4]),
    "LoRA": ("float32", build_adamw, [1e-3, 3e-3, 1e-2]),
    # Keras's Adafactor caps its rate at 1 / sqrt(step), which exceeds these rates.
    "Adafactor": ("float32", keras.optimizers.Adafactor, [1e-4, 3e-4, 1e-3]),
}


def train_and_evaluate(method, rate):
    keras.utils.set_random_seed(0)
    dtype, build_optimizer, _ = METHODS[method]
    model, tokenizer = finetune_text.load_model_and_tokenizer(PRESET, dtype)
    (x, y), validation, test = (
        keras.tree.map_structure(
            lambda array, rows=rows: array[rows],
            finetune_text.split_into_sequences(
                tokenizer.encode(text[:40_000]).ids, SEQUENCE_LENGTH
            )[0],
        )
        for text, rows in (
            (read_wikitext_file("test.txt"), slice(STEP_COUNT * BATCH_SIZE)),
            (read_wikitext_file("valid.txt"), slice(HELD_OUT_SIZE)),
            (read_wikitext_file("valid.txt")[500_000:], slice(HELD_OUT_SIZE)),
        )
    )
    if method == "LoRA":
        model.backbone.enable_lora(8)
    finetune_text.compile_model(
        model, build_optimizer(TASO.late(rate, total_steps=STEP_COUNT))
    )
    options = {"batch_size": BATCH_SIZE, "verbose": 0}
    initial_test_loss = model.evaluate(*test, **options)
    start = time.process_time()
    model.fit(x, y, shuffle=False, **options)
    return {
        "CPU seconds": time.process_time() - start,
        "validation": model.evaluate(*validation, **options),
        "initial test": initial_test_loss,
        "test": model.evaluate(*test, **options),
        "peak GB": finetune_text.get_peak_rss_gigabytes(),
        "learning rate": rate,
    }


def plot_results(table):
    figure = Figure((6, 3.4), layout="constrained")
    ax = figure.subplots()
    for method, row in table.iterrows():
        point = row["peak GB"], row["test"]
        ax.plot(*point, "o", color="C3" if method.startswith("GOD") else "C0")
        ax.annotate(method, point, (0, 6), textcoords="offset points", ha="center")
    ax.set(xlabel="peak memory of the process, GB", ylabel="test loss")
    ax.set_title("Fine-tuning distilgpt2 (lower left is better)")
    ax.margins(0.15)
    ax.grid(alpha=0.3)
    figure.savefig(get_output_directory() / "finetune.png")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    rows = {}
    os.environ.update(KERAS_BACKEND="torch", OMP_NUM_THREADS="1")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for method in parser.parse_args(argv).methods:
            runs = [
                runner.load_or_compute(
                    "finetune-text",
                    f"{method} {rate}",
                    lambda run=(method, rate): pool.apply(train_and_evaluate, run),
                )
                for rate in METHODS[method][2]
            ]
            rows[method] = min(runs, key=lambda run: run["validation"])
    table = pd.DataFrame(rows).drop("backend").T
    title = "distilgpt2 on WikiText-2, at each method's best learning rate"
    reporting.print_table(title, table.map("{:.4g}".format))
    plot_results(table)


if __name__ == "__main__":
    main()
