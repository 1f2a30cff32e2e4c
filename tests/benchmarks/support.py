"""Helpers for the tests of the benchmarks."""


def get_row_cells(output, label):
    """Returns the cells of the first Markdown table row labelled `label`."""
    rows = [[x.strip() for x in line.split("|")[1:-1]] for line in output.splitlines()]
    return next(row[1:] for row in rows if row and row[0] == label)
