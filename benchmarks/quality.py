"""Compares GOD at one fixed setting with baselines that are tuned per task."""

import functools
from dataclasses import replace

from keras import optimizers
from keras.callbacks import ReduceLROnPlateau

from benchmarks import data, methods, pretrained, reporting, runner, text_data
from benchmarks.methods import ADAM, GOD_DEFAULT, GOD_WHITENED, MUON
from benchmarks.runner import Method
from benchmarks.tasks import TASKS, WORDS_3M_TASK
from keras_taso import GOD, GODCallback

FROM_SCRATCH_TASK_NAMES = [
    *("mlp", "convnet", "tabular", "rare", "recommender"),
    *("language", "words", "recurrent", "full-batch", "large-batch"),
]
PRETRAINED_TASK_NAMES = ["probe", "finetune", "minilm", "distilgpt2"]
MAIN_TASKS = [TASKS[name] for name in FROM_SCRATCH_TASK_NAMES + PRETRAINED_TASK_NAMES]


def _derive_task(name, base_name, train_size=None, **overrides):
    base = TASKS[base_name]

    def load_splits():
        return data.truncate_splits(base.load_splits(), train_size, None, None)

    return replace(base, **{"name": name, "load_splits": load_splits} | overrides)


def _load_large_sst2():
    splits = text_data.load_sst2(pretrained.MINILM, 32)
    return data.truncate_splits(splits, 6_000, None, None)


TASK_VARIANTS = [
    _derive_task("batch-1", "mlp", 10_000, batch_size=1, epochs=1),
    _derive_task("batch-1024", "mlp", batch_size=1024),
    _derive_task("bfloat16", "language", dtype_policy="bfloat16"),
    _derive_task(
        "lora",
        "minilm",
        build_model=functools.partial(pretrained.load_minilm, lora_rank=8),
    ),
    _derive_task("3000-steps", "minilm", load_splits=_load_large_sst2, batch_size=2),
    _derive_task(
        "gpt2-124M",
        "distilgpt2",
        build_model=functools.partial(pretrained.load_gpt2, model_name=pretrained.GPT2),
    ),
]
PLATEAU_METHODS = [
    Method(
        "GOD(), GODCallback", lambda *_: GOD(), build_callbacks=lambda: [GODCallback()]
    ),
    methods.GOD_CONSTANT_RATE,
    Method(
        "Adam(), ReduceLROnPlateau",
        lambda *_: optimizers.Adam(),
        build_callbacks=lambda: [ReduceLROnPlateau(patience=3)],
    ),
]
BASELINES = [ADAM, methods.ADAFACTOR, methods.PRODIGY, methods.SGD]
ABLATIONS = [
    *(methods.GOD_LARGE_MODEL_PATH, methods.GOD_NO_MOMENTUM),
    *(methods.GOD_DITHER, methods.GOD_THESIS_SCHEDULE),
    *(methods.GOD_CONSTANT_RATE, methods.ADAM_CONSTANT_RATE),
]

# Study name: (tasks, methods).
STUDIES = {
    "rivals": (MAIN_TASKS, [GOD_DEFAULT, *BASELINES]),
    "settings": (MAIN_TASKS, [GOD_DEFAULT, *ABLATIONS]),
    "away": (TASK_VARIANTS, [GOD_DEFAULT, ADAM]),
    "plateau": (
        [
            replace(TASKS[name], epochs=30, validate_every_epoch=True)
            for name in ("mlp", "tabular")
        ],
        PLATEAU_METHODS,
    ),
    "whitened": (
        [TASKS["language"], TASKS["words"], WORDS_3M_TASK],
        [
            *(ADAM, GOD_DEFAULT, GOD_WHITENED, MUON),
            *(methods.halve_steps(method) for method in (GOD_WHITENED, MUON)),
        ],
    ),
}


def main(argv=None):
    task_names = sorted({task.name for tasks, _ in STUDIES.values() for task in tasks})
    parser = runner.build_argument_parser(__doc__, task_names)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument(
        "--methods", nargs="+", metavar="NAME", help="a subset of the study's methods"
    )
    args = parser.parse_args(argv)
    tasks, study_methods = STUDIES[args.study]
    methods_by_name = {method.name: method for method in study_methods}
    method_names = list(dict.fromkeys(args.methods or methods_by_name))
    if unknown := [name for name in method_names if name not in methods_by_name]:
        parser.error(
            f"--methods for {args.study} must be among {list(methods_by_name)}, "
            f"received {unknown}"
        )
    tasks = [task for task in tasks if task.name in args.tasks]
    if not tasks:
        parser.error(f"{args.study} has none of the tasks {args.tasks}")

    runner.enable_compilation_cache()
    selected_methods = [methods_by_name[name] for name in method_names]
    runs = runner.compare_methods(tasks, selected_methods, args.seeds)
    reporting.print_table("Test accuracy or loss", reporting.pivot_runs(runs).T)
    validation_scores = reporting.pivot_runs(runs, "validation")
    reporting.print_table("Validation accuracy or loss", validation_scores.T)
    reporting.print_learning_rates(runs)
    state_sizes = reporting.pivot_runs(runs, "state_bytes", lambda x: f"{x.mean():.2g}")
    reporting.print_table("Optimizer state, in bytes per parameter", state_sizes.T)
    if all(task.validate_every_epoch for task in tasks):
        reporting.plot_validation_curves(runs, args.study)


if __name__ == "__main__":
    main()
