"""The optimizers that the quality benchmark compares."""

from dataclasses import replace
from unittest import mock

import optax
from keras import optimizers

from benchmarks.optax_optimizer import OptaxOptimizer
from benchmarks.runner import Method
from keras_taso import GOD, TASO
from keras_taso.god.rules import scaled


class LargeModelGOD(GOD):
    """Has momentum only on small variables, as GOD has on a model of 2**24 weights."""

    def build(self, variables):
        with mock.patch.object(scaled, "MAX_MOMENTUM_MODEL_SIZE", 0):
            super().build(variables)


def create_late_taso_method(name, build_optimizer, learning_rate=1.0, **kwargs):
    """Returns a method that calls `build_optimizer` on a `TASO.late` schedule."""
    return Method(
        name, lambda rate, _: build_optimizer(TASO.late(rate)), learning_rate, **kwargs
    )


def halve_steps(method):
    return replace(method, name=f"{method.name}, half the steps", step_fraction=0.5)


ADAM = create_late_taso_method(
    "Adam, tuned",
    optimizers.Adam,
    10**-2.5,
    tuned=True,
    initial_rates={
        **dict.fromkeys(["tabular", "rare", "recommender", "recurrent"], 1e-2),
        **dict.fromkeys(["mlp", "finetune"], 1e-3),
        **dict.fromkeys(["distilgpt2", "batch-1"], 10**-3.5),
        **dict.fromkeys(["minilm", "gpt2-124M"], 1e-4),
        **dict.fromkeys(["full-batch", "large-batch"], 1e-2),
        "3000-steps": 10**-4.5,
        "probe": 0.1,
    },
)
ADAFACTOR = create_late_taso_method(
    "Adafactor, tuned",
    lambda schedule: OptaxOptimizer(optax.adafactor, schedule),
    10**-1.5,
    tuned=True,
    initial_rates={"minilm": 10**-2.5, "distilgpt2": 10**-2.5},
)
SGD = create_late_taso_method(
    "SGD, tuned",
    optimizers.SGD,
    10**-0.5,
    tuned=True,
    initial_rates={
        "minilm": 0.1,
        "distilgpt2": 1e-2,
        "finetune": 0.1,
        "recommender": 10.0,
    },
)
PRODIGY = create_late_taso_method(
    "Prodigy", lambda schedule: OptaxOptimizer(optax.contrib.prodigy, schedule)
)
MUON = create_late_taso_method(
    "Muon, tuned",
    # No weight decay, like every other method.
    lambda schedule: optimizers.Muon(schedule, weight_decay=0.0, adam_weight_decay=0.0),
    10**-2.5,
    tuned=True,
)
ADAM_CONSTANT_RATE = Method("Adam(), no schedule", lambda *_: optimizers.Adam(), 1e-3)

GOD_DEFAULT = create_late_taso_method("GOD", GOD)
GOD_WHITENED = create_late_taso_method(
    "GOD, whitened", lambda schedule: GOD(schedule, rule="whitened")
)
GOD_DITHER = create_late_taso_method(
    "GOD, dither", lambda schedule: GOD(schedule, dither=True)
)
GOD_NO_MOMENTUM = create_late_taso_method(
    "GOD, momentum=0", lambda schedule: GOD(schedule, momentum=0)
)
GOD_LARGE_MODEL_PATH = create_late_taso_method("GOD, large-model path", LargeModelGOD)
GOD_THESIS_SCHEDULE = Method("GOD, thesis schedule", lambda rate, _: GOD(TASO(rate)))
GOD_CONSTANT_RATE = Method("GOD(), no schedule", lambda *_: GOD())
