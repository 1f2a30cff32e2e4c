"""The command line and tables of each training study, on tiny local data."""

import pytest

from benchmarks import (
    quality,
    schedules,
    thesis,
    training_aware,
)
from tests.benchmarks.support import get_row_cells
from tests.support import (
    requires_backend,
    torch_only,
)


@torch_only
def test_quality_reports_test_scores_at_best_learning_rate(stub_training, capsys):
    quality.main(["rivals", "--tasks", "mlp", "--seeds", "3"])
    output = capsys.readouterr().out
    untuned, tuned = "89.00 ± 1.00", "91.00 ± 1.00"
    assert get_row_cells(output, "mlp") == [untuned, tuned, tuned, untuned, tuned]
    assert get_row_cells(output, "Adam, tuned") == ["0.01"]


@torch_only
def test_schedules_reports_confidence_intervals(stub_training, capsys):
    schedules.main(["--tasks", "digits", "--seeds", "3"])
    assert get_row_cells(capsys.readouterr().out, "cosine") == ["91.00 ± 2.48"]


@torch_only
def test_patience_study_reports_epoch_counts(stub_training, capsys):
    training_aware.main(["patience", "--tasks", "mlp", "--seeds", "1"])
    scores, epochs = capsys.readouterr().out.split("Epochs")
    assert get_row_cells(scores, "EarlyStopping") + get_row_cells(
        epochs, "EarlyStopping"
    ) == [
        "89.00",
        "2.0",
    ]


@torch_only
@pytest.mark.parametrize(
    ("arguments", "label", "expected"),
    [
        (["8", "--seeds", "1"], "GOD", ["88.00", "93.00", "1.000", "none"]),
        (
            ["11", "--seeds", "3"],
            "Adagrad",
            ["90.30 ± 1.00", "94.30", "1.000 ± 0.000", "75.16"],
        ),
    ],
)
def test_tables_show_measured_and_published_results(
    arguments, label, expected, stub_training, tmp_path, capsys
):
    thesis.main(arguments)
    assert get_row_cells(capsys.readouterr().out, label) == expected
    assert (tmp_path / f"table-{arguments[0]}.png").exists()


@torch_only
def test_trains_with_width_multiplier(capsys):
    thesis.main(
        ["11", "--only", "TASO", "--epochs", "1", "--seeds", "1", "--width", "0.5"]
    )
    accuracy, best, loss, _ = get_row_cells(capsys.readouterr().out, "TASO")
    assert float(accuracy) == float(best) and 0 < float(loss) < 9


@requires_backend("jax")
@pytest.mark.parametrize(
    "arguments", [["parity"], ["autoencoding", "--dependent", "80"]], ids=lambda a: a[0]
)
def test_god_paper_reports_errors_and_saves_plot(arguments, tmp_path, capsys):
    from benchmarks import god_paper

    god_paper.main(
        [*arguments, "--epochs", "2", "--seeds", "1", "--only", "GOD", "SGD"]
    )
    output = capsys.readouterr().out
    error = get_row_cells(
        output, "GOD" if arguments == ["parity"] else "70 units, 80%"
    )[0]
    assert 0 < float(error) < (2 if arguments == ["parity"] else 2000)
    assert (tmp_path / f"{arguments[0]}.png").exists()


@torch_only
def test_quality_runs_only_the_selected_methods(stub_training, capsys):
    quality.main(["rivals", "--tasks", "mlp", "--methods", "Adam, tuned"])
    test_table, validation_table = capsys.readouterr().out.split("Validation")
    assert get_row_cells(test_table, "mlp") == ["91.00 ± 1.00"]
    assert get_row_cells(validation_table, "mlp") == ["90.00 ± 0.00"]
    with pytest.raises(SystemExit):
        quality.main(["rivals", "--methods", "Adam"])
    assert "received ['Adam']" in capsys.readouterr().err
