"""The benchmarks' datasets."""

import numpy as np

from benchmarks import (
    data,
    god_paper_data,
    pretrained,
    tasks,
    text_data,
)
from tests.support import (
    torch_only,
)


@torch_only
def test_out_of_vocabulary_words_have_id_zero(tmp_path):
    (tmp_path / "wikitext-2").mkdir()
    (tmp_path / "wikitext-2/test.txt").write_text("a b a c a b")
    (tmp_path / "wikitext-2/valid.txt").write_text("b a x b a c ")
    splits = text_data.load_wikitext_words(3, 2)
    assert [sorted(x.tolist()) for x, _ in splits] == [
        [[0, 1], [1, 2]],
        [[2, 1]],
        [[2, 1]],
    ]
    assert splits[1][1].tolist() == [[1, 0]]


@torch_only
def test_parity_and_autoencoding_data():
    x, y = god_paper_data.generate_parity()
    assert len(np.unique(x, axis=0)) == 1024
    # Each input of +1 flips the parity, and each input of -1 preserves it.
    np.testing.assert_array_equal(y, -np.cumprod(-x, axis=1))
    ranks = [
        np.linalg.matrix_rank(
            god_paper_data.generate_correlated_signs(n, np.random.default_rng(0))
        )
        for n in (0, 99)
    ]
    assert ranks == [100, 5]


@torch_only
def test_full_batch_task_repeats_one_batch_and_holds_out_other_points():
    task = tasks.TASKS["full-batch"]
    (x, _), *held_out = task.splits
    batches = x.reshape(task.steps_per_epoch, task.batch_size)
    assert not task.shuffle and (batches == batches[0]).all()
    assert not any(np.isin(held_out_x, batches[0]).any() for held_out_x, _ in held_out)


@torch_only
def test_probe_embeddings_are_computed_once(monkeypatch):
    dataset = np.arange(12.0)[:, None], np.arange(12)
    monkeypatch.setattr(data, "load_images", lambda _: (dataset, dataset))
    for compute_embeddings in (np.negative, None):
        monkeypatch.setattr(
            pretrained, "compute_resnet18_embeddings", compute_embeddings
        )
        splits = tasks.TASKS["probe"].load_splits()
        assert [len(y) for _, y in splits] == [8, 4, 12]
        assert all((x[:, 0] == -y).all() for x, y in splits)
