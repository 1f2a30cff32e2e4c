"""Measures the peak memory of `fit()` on torch, and of `predict()` for reference.

Each method runs in a separate process. On a CPU the result is the peak RSS minus
the RSS after imports, and on a GPU it is torch's peak allocation.
"""

import argparse
import math
import multiprocessing
import os
import re
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import torch

from benchmarks import models, reporting
from keras_taso import GOD, TASO

# Model size: (width, depth).
MODEL_SIZES = {"30M": (512, 8), "200M": (1024, 16), "1B": (2048, 20)}
STEP_COUNT, BATCH_SHAPE, VOCABULARY_SIZE = 4, (2, 32), 4096


def build_god(**kwargs):
    return GOD(TASO.late(1.0, total_steps=STEP_COUNT), **kwargs)


# Method name: (weight dtype, optimizer factory).
METHODS = {
    "predict": ("bfloat16", None),
    "GOD in backward": ("bfloat16", lambda: build_god(update_in_backward=True)),
    "GOD": ("bfloat16", build_god),
    "whitened in backward": (
        "bfloat16",
        lambda: build_god(update_in_backward=True, rule="whitened"),
    ),
    "GOD in backward, float32": ("float32", lambda: build_god(update_in_backward=True)),
    "Muon, float32": ("float32", lambda: keras.optimizers.Muon(1e-4)),
    "AdamW, float32": ("float32", lambda: keras.optimizers.AdamW(1e-4)),
}


def get_peak_rss():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def measure_peak_memory(method, size):
    dtype, build_optimizer = METHODS[method]
    keras.config.set_dtype_policy(dtype)
    keras.utils.set_random_seed(0)
    tokens = np.random.randint(
        VOCABULARY_SIZE, size=(BATCH_SHAPE[0], BATCH_SHAPE[1] + 1)
    )
    x, y = (np.tile(part, (STEP_COUNT, 1)) for part in (tokens[:, :-1], tokens[:, 1:]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float32")
    baseline_rss = get_peak_rss()
    width, depth = MODEL_SIZES[size]
    model = models.build_transformer(
        BATCH_SHAPE[1:], VOCABULARY_SIZE, width, depth, head_count=width // 64
    )
    if build_optimizer:
        model.compile(build_optimizer(), loss)
        model.fit(x, y, batch_size=BATCH_SHAPE[0], verbose=0)
    else:
        model.predict(x, batch_size=BATCH_SHAPE[0], verbose=0)
    peak_bytes = torch.cuda.max_memory_allocated() or get_peak_rss() - baseline_rss
    parameter_count = sum(math.prod(variable.shape) for variable in model.weights)
    return {
        "bytes per parameter": peak_bytes / parameter_count,
        "peak RSS, GB": get_peak_rss() / 1e9,
        "parameters, M": parameter_count / 1e6,
        "loss on the batch": float(loss(y[:2], model.predict(x[:2], verbose=0))),
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=MODEL_SIZES, default="200M")
    parser.add_argument(
        "--methods", "--ways", nargs="+", choices=METHODS, default=list(METHODS)
    )
    args = parser.parse_args(argv)
    # The mmap threshold returns freed tensors to the OS, so RSS tracks live memory.
    os.environ.update(KERAS_BACKEND="torch", MALLOC_MMAP_THRESHOLD_="131072")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = {
            method: pool.apply(measure_peak_memory, (method, args.size))
            for method in args.methods
        }
    table = pd.DataFrame(rows).T.map("{:.4g}".format)
    reporting.print_table(
        f"A transformer of {args.size} parameters, on 64 tokens", table
    )


if __name__ == "__main__":
    main()
