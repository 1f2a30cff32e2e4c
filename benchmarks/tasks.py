"""The tasks that the studies share."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import keras

from benchmarks import data, models, pretrained, text_data
from keras_taso import GOD

RECOMMENDER_ID_COUNT = 20_000


@dataclass(frozen=True)
class Task:
    """A model, its data and its training budget.

    Attributes:
        build_model: Maps `(input_shape, output_count)` to an uncompiled model.
        load_splits: Returns the train, validation and test datasets.
        metric: "accuracy", in percent, or "loss".
        loss: Defaults to MSE if `output_count` is 1, and else to cross-entropy.
        dtype_policy: The dtype policy of GOD's runs.
        permute_per_seed: Permutes the training data by seed. Keras shuffles
            identically under every seed, so a task with no randomly initialized
            weights needs this for its seeds to differ.
        shuffle: Whether `fit()` shuffles the training data.
        validate_every_epoch: If false, only the last epoch is validated.
        tuning_seed_count: The number of seeds that the rate search averages over.
    """

    name: str
    build_model: Callable
    load_splits: Callable
    output_count: int
    epochs: int
    batch_size: int
    metric: str = "accuracy"
    loss: keras.Loss | None = None
    dtype_policy: str = "float32"
    permute_per_seed: bool = False
    shuffle: bool = True
    validate_every_epoch: bool = False
    tuning_seed_count: int = 1

    @functools.cached_property
    def splits(self):
        return self.load_splits()

    @property
    def steps_per_epoch(self):
        return math.ceil(len(self.splits[0][0]) / self.batch_size)

    @property
    def metric_sign(self):
        """1 if a higher metric is better, else -1."""
        return 1 if self.metric == "accuracy" else -1

    def build_compiled_model(self, optimizer):
        # Keras's Adam cannot train bfloat16 weights, so baselines use float32.
        keras.config.set_dtype_policy(
            self.dtype_policy if isinstance(optimizer, GOD) else "float32"
        )
        model = self.build_model(self.splits[0][0].shape[1:], self.output_count)
        keras.config.set_dtype_policy("float32")
        crossentropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        loss = self.loss or ("mse" if self.output_count == 1 else crossentropy)
        metrics = ["accuracy"] if self.metric == "accuracy" else None
        model.compile(optimizer, loss, metrics=metrics)
        return model


def _load_image_splits(name, train_size, validation_size, test_size=10_000):
    train, test = data.load_images(name)
    return [
        *data.split_dataset(train, train_size, validation_size),
        *data.split_dataset(test, test_size),
    ]


def _load_probe_splits():
    def compute_arrays():
        splits = _load_image_splits("cifar10", 4_800, 2_000, 5_000)
        embed = pretrained.compute_resnet18_embeddings
        return [array for x, y in splits for array in (embed(x), y)]

    name = f"resnet18-embeddings-{data.get_cache_name('cifar10')}"
    arrays = data.load_or_compute_arrays(name, compute_arrays)
    return list(itertools.batched(arrays, 2, strict=True))


TASKS = {
    task.name: task
    for task in [
        Task(
            "mlp",
            models.build_mlp,
            lambda: _load_image_splits("fashion_mnist", 50_000, 10_000),
            output_count=10,
            epochs=10,
            batch_size=128,
        ),
        Task(
            "convnet",
            models.build_convnet,
            lambda: _load_image_splits("fashion_mnist", 20_000, 5_000),
            output_count=10,
            epochs=6,
            batch_size=64,
        ),
        Task(
            "language",
            models.build_transformer,
            lambda: data.split_dataset(
                text_data.load_python_source(32), 4_800, 1_024, 4_096
            ),
            output_count=128,
            epochs=6,
            batch_size=24,
            metric="loss",
        ),
        Task(
            "tabular",
            functools.partial(models.build_mlp, hidden_widths=(128, 64)),
            lambda: data.split_dataset(data.load_diamonds(), 32_000, 10_000, 11_000),
            output_count=1,
            epochs=20,
            batch_size=128,
            metric="loss",
        ),
        Task(
            "finetune",
            pretrained.load_resnet18,
            lambda: _load_image_splits("cifar10", 1_600, 1_000, 3_000),
            output_count=10,
            epochs=3,
            batch_size=32,
        ),
        Task(
            "rare",
            functools.partial(models.build_mlp, hidden_widths=(24,)),
            lambda: data.split_dataset(
                data.generate_imbalanced_labels(), 12_000, 100_000, 100_000
            ),
            output_count=1,
            epochs=3,
            batch_size=16,
            metric="loss",
            loss=keras.losses.BinaryCrossentropy(from_logits=True),
        ),
        Task(
            "words",
            functools.partial(models.build_transformer, width=64),
            lambda: data.truncate_splits(
                text_data.load_wikitext_words(2_048, 32), 7_200, 512, 1_024
            ),
            output_count=2_048,
            epochs=1,
            batch_size=16,
            metric="loss",
        ),
        Task(
            "recommender",
            functools.partial(models.build_recommender, id_count=RECOMMENDER_ID_COUNT),
            lambda: data.split_dataset(
                data.generate_ratings(RECOMMENDER_ID_COUNT), 240_000, 30_000, 30_000
            ),
            output_count=1,
            epochs=2,
            batch_size=256,
            metric="loss",
        ),
        Task(
            "recurrent",
            models.build_lstm,
            lambda: data.split_dataset(
                text_data.load_python_source(32), 16_000, 1_024, 4_096
            ),
            output_count=128,
            epochs=1,
            batch_size=16,
            metric="loss",
        ),
        Task(
            "minilm",
            pretrained.load_minilm,
            lambda: data.truncate_splits(
                text_data.load_sst2(pretrained.MINILM, 32), 1_600, 872, 1_821
            ),
            output_count=2,
            epochs=1,
            batch_size=16,
        ),
        Task(
            "distilgpt2",
            pretrained.load_gpt2,
            lambda: data.truncate_splits(
                text_data.load_wikitext_tokens(pretrained.GPT2, 32), 200, 32, 64
            ),
            output_count=50_257,
            epochs=1,
            batch_size=4,
            permute_per_seed=True,
            metric="loss",
        ),
        Task(
            "probe",
            functools.partial(models.build_mlp, hidden_widths=()),
            _load_probe_splits,
            output_count=10,
            epochs=1,
            batch_size=32,
            tuning_seed_count=3,
        ),
        Task(
            "full-batch",
            functools.partial(models.build_mlp, hidden_widths=(64, 64)),
            lambda: data.generate_curve_splits(256, 1_500),
            output_count=1,
            epochs=1,
            batch_size=256,
            metric="loss",
            shuffle=False,
            tuning_seed_count=3,
        ),
        Task(
            "large-batch",
            models.build_transformer,
            lambda: data.split_dataset(
                text_data.load_python_source(32), 32_000, 1_024, 4_096
            ),
            output_count=128,
            epochs=1,
            batch_size=128,
            metric="loss",
        ),
        Task(
            "digits",
            functools.partial(models.build_mlp, hidden_widths=(64,)),
            lambda: data.split_dataset(data.load_digits(), 900, 300, 597),
            output_count=10,
            epochs=20,
            batch_size=32,
            # With one seed, two validation images can change the selected rate.
            tuning_seed_count=5,
        ),
    ]
}
WORDS_3M_TASK = replace(
    TASKS["words"],
    name="words-3M",
    build_model=functools.partial(
        models.build_transformer, width=256, depth=3, head_count=4
    ),
    batch_size=32,
)
