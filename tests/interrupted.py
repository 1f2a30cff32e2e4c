"""Runs that save in every way, and are killed. `test_resume.py` continues them."""

import os
import pickle
import signal
import sys
from pathlib import Path

import keras
from keras.callbacks import BackupAndRestore, LambdaCallback, ModelCheckpoint

from keras_taso import GOD, TASO
from tests.support import BACKEND, build_callbacks, compile_model, fit_model, framework

EPOCHS, KILLED_AT = 8, 4
OPTIMIZERS = {
    "taso": lambda: keras.optimizers.Adam(TASO(0.1, warmup_fraction=0.1)),
    "god": lambda: GOD(rule="sign", initial_radius=0.25, shrink=0.9, grow=1.1),
    "combined": lambda: GOD(TASO(1), dither=True, momentum=0.5),
    "default": lambda: GOD(TASO.late(1.0)),
}
RUNS = [(name, "savers-first") for name in OPTIMIZERS] + [("default", "savers-last")]


def build_model(name, seed=3):
    keras.utils.set_random_seed(seed)
    return compile_model(OPTIMIZERS[name]())


def create_checkpoint(model):
    return framework.train.Checkpoint(model=model, optimizer=model.optimizer)


def build_savers(model, directory):
    def save_manually(*_):
        (directory / "model.pickle").write_bytes(pickle.dumps(model))
        if BACKEND == "tensorflow":
            create_checkpoint(model).write(str(directory / "checkpoint"))

    return [
        ModelCheckpoint(directory / "model.keras"),
        ModelCheckpoint(directory / "model.weights.h5", save_weights_only=True),
        BackupAndRestore(str(directory / "backup")),
        LambdaCallback(on_epoch_end=save_manually),
    ]


def run_nested(root, runs):
    """Starts each run inside the one before, so that one signal kills them all."""
    if not runs:
        os.kill(os.getpid(), signal.SIGKILL)
    name, order = runs[0]
    model = build_model(name)
    groups = [build_savers(model, root / f"{name}-{order}"), build_callbacks(model)]
    first, last = groups if order == "savers-first" else groups[::-1]
    kill_callback = LambdaCallback(
        on_epoch_begin=lambda epoch, _: (
            epoch == KILLED_AT and run_nested(root, runs[1:])
        )
    )
    fit_model(model, [*first, *last, kill_callback], epochs=EPOCHS)


if __name__ == "__main__":
    run_nested(Path(sys.argv[1]), RUNS)
