"""Fully fine-tunes a KerasHub language model, in about the memory of inference.

KERAS_BACKEND=torch python examples/finetune_text.py my_text.txt
KERAS_BACKEND=torch python examples/finetune_text.py tiny_shakespeare

After an interruption, run the same command again.
"""

import argparse
import resource
import sys
import zlib
from pathlib import Path

import keras
import keras_hub
import numpy as np
from tokenizers import Tokenizer

import keras_taso


def read_text(source: str) -> str:
    """Reads a UTF-8 file, or the train split of a tfds text dataset."""
    path = Path(source).expanduser()
    if path.exists() or path.suffix:
        return path.read_text("utf-8-sig")
    import tensorflow_datasets as tfds

    examples = tfds.as_numpy(tfds.load(source, split="train"))
    return "\n".join(example["text"].decode() for example in examples)


def split_into_sequences(tokens: list[int], length: int):
    """Returns (inputs, next tokens) for the first 90% and the last 10% of `tokens`."""
    rows = np.array(tokens[: len(tokens) - len(tokens) % (length + 1)], "int32")
    rows = rows.reshape(-1, length + 1)
    return [
        ({"token_ids": x[:, :-1], "padding_mask": x[:, :-1] >= 0}, x[:, 1:])
        for x in np.split(rows, [len(rows) * 9 // 10])
    ]


def load_model_and_tokenizer(preset: str, dtype: str):
    """Loads `preset`, a directory or `hf://NAME` with a model and `tokenizer.json`."""
    model = keras_hub.models.CausalLM.from_preset(
        preset, preprocessor=None, dtype=dtype
    )
    if preset.startswith("hf://"):
        tokenizer = Tokenizer.from_pretrained(preset.removeprefix("hf://"))
    else:
        tokenizer = Tokenizer.from_file(Path(preset, "tokenizer.json"))
    return model, tokenizer.compile()


def compile_model(model, optimizer):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float32")
    model.compile(optimizer, loss, metrics=[], weighted_metrics=[])


def get_peak_rss_gigabytes() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", help="a text file, or the name of a tfds dataset")
    parser.add_argument("--preset", default="hf://distilbert/distilgpt2")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--save-every", type=int, default=200, help="in batches")
    parser.add_argument("--output", type=Path, default=Path("output/finetuned"))
    args = parser.parse_args(argv)
    for name in ("length", "batch_size", "epochs", "save_every"):
        if (value := getattr(args, name)) < 1:
            parser.error(
                f"--{name.replace('_', '-')} must be at least 1, received {value}"
            )
    try:
        text = read_text(args.text)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    if not text.strip():
        parser.error(f"{args.text} is empty")

    model, tokenizer = load_model_and_tokenizer(args.preset, args.dtype)
    tokens = tokenizer.encode(text, padding=None, truncation=None).ids
    (x, y), held_out = split_into_sequences(tokens, args.length)
    if not len(y):
        parser.error(f"{args.text} needs at least {2 * args.length + 2} tokens")
    steps_per_epoch = -(-len(y) // args.batch_size)
    schedule = keras_taso.TASO.late(1.0, total_steps=args.epochs * steps_per_epoch)
    compile_model(model, keras_taso.GOD(schedule, update_in_backward=True))
    options = {"batch_size": args.batch_size, "verbose": 0}
    print(f"Held-out loss before: {model.evaluate(*held_out, **options):.3f}")

    args.output.mkdir(parents=True, exist_ok=True)
    # The name hashes the run's config, so that a different run does not resume from it.
    config = text, args.preset, args.dtype, args.length, args.batch_size, args.epochs
    config_hash = zlib.crc32(repr(config).encode())
    checkpoint_path = args.output / f"backup-{config_hash:x}.weights.h5"
    temporary_path = args.output / "temporary.weights.h5"
    if checkpoint_path.exists():
        model.load_weights(checkpoint_path)
    # `iterations` determines the offset into the data, so a run resumes mid-epoch.
    while (step := int(model.optimizer.iterations)) < schedule.total_steps:
        epoch, step_in_epoch = divmod(step, steps_per_epoch)
        permutation = np.random.default_rng(epoch).permutation(len(y))
        rows = permutation[step_in_epoch * args.batch_size :][
            : args.save_every * args.batch_size
        ]
        chunk = keras.tree.map_structure(lambda array, rows=rows: array[rows], (x, y))
        print(f"Batch {step} of {schedule.total_steps}")
        model.fit(*chunk, batch_size=args.batch_size, shuffle=False)
        model.save_weights(temporary_path)
        temporary_path.replace(checkpoint_path)
    checkpoint_path.replace(args.output / "model.weights.h5")
    print(f"Held-out loss after: {model.evaluate(*held_out, **options):.3f}")
    print(f"Peak memory of the process: {get_peak_rss_gigabytes():.2f} GB")


if __name__ == "__main__":
    main()
