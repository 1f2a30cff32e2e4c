"""The text datasets of the benchmarks, as arrays of token ids."""

import collections

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

from benchmarks.data import Dataset, get_dataset_directory, shuffle_dataset

BYTE_VOCABULARY_SIZE = 128


def split_into_sequences(token_ids, sequence_length: int) -> Dataset:
    """Returns shuffled non-overlapping sequences, and their next-token targets."""
    token_ids, row_length = np.asarray(token_ids, "int32"), sequence_length + 1
    rows = token_ids[: len(token_ids) // row_length * row_length]
    rows = rows.reshape(-1, row_length)
    return shuffle_dataset(rows[:, :-1], rows[:, 1:])


def load_byte_sequences(paths, sequence_length: int) -> Dataset:
    """Concatenates the files' bytes, clipped to `BYTE_VOCABULARY_SIZE` token ids."""
    text = np.frombuffer(b"".join(path.read_bytes() for path in paths), np.uint8)
    token_ids = np.minimum(text, BYTE_VOCABULARY_SIZE - 1)
    return split_into_sequences(token_ids, sequence_length)


def load_python_source(sequence_length: int) -> Dataset:
    """Loads the bytes of a pinned copy of Python's standard library."""
    directory = get_dataset_directory("python")
    paths = sorted(path for path in directory.iterdir() if path.suffix == ".py")
    return load_byte_sequences(paths, sequence_length)


def read_wikitext_file(filename: str) -> str:
    return (get_dataset_directory("wikitext-2") / filename).read_text("utf-8")


def _read_wikitext_splits() -> list[str]:
    """Returns test.txt for training, and valid.txt's halves for validation and test."""
    held_out = read_wikitext_file("valid.txt")
    midpoint = len(held_out) // 2
    return [read_wikitext_file("test.txt"), held_out[:midpoint], held_out[midpoint:]]


def load_wikitext_words(vocabulary_size: int, sequence_length: int) -> list[Dataset]:
    """Tokenizes at whitespace. Out-of-vocabulary words have id 0."""
    splits = [text.split() for text in _read_wikitext_splits()]
    vocabulary = collections.Counter(splits[0]).most_common(vocabulary_size - 1)
    word_ids = {word: index for index, (word, _) in enumerate(vocabulary, 1)}
    return [
        split_into_sequences([word_ids.get(word, 0) for word in words], sequence_length)
        for words in splits
    ]


def load_wikitext_tokens(model_name: str, sequence_length: int) -> list[Dataset]:
    tokenizer = Tokenizer.from_pretrained(model_name).compile()
    encodings = tokenizer.encode_batch(_read_wikitext_splits())
    return [split_into_sequences(split.ids, sequence_length) for split in encodings]


def load_sst2(model_name: str, sequence_length: int) -> list[Dataset]:
    """Loads sentences, truncated or zero-padded to `sequence_length`, and labels."""
    tokenizer, splits = Tokenizer.from_pretrained(model_name).compile(), []
    for filename in ("train.txt", "dev.txt", "test.txt"):
        path = get_dataset_directory("sst-2") / filename
        lines = path.read_text("utf-8").splitlines()
        encodings = tokenizer.encode_batch(
            [line[2:] for line in lines],
            truncation=Truncation(sequence_length),
            padding=Padding(length=sequence_length),
        )
        x = np.array([sentence.ids for sentence in encodings], "int32")
        splits.append(shuffle_dataset(x, np.array([int(line[0]) for line in lines])))
    return splits
