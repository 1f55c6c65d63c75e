"""Averaging of per-step metrics into rows, and the table of those rows."""

import dataclasses
from typing import Any

import numpy as np

Columns = dict[str, np.ndarray]  # Each array has a leading axis of rows or of steps.


class History:
    """Columns of equal length. A row without a value for a column has NaN there."""

    def __init__(self, columns: dict[str, Any] | None = None) -> None:
        self._buffers: Columns = {"loss": np.zeros(0)}
        self.row_count = 0
        if columns:
            self.append_rows({name: np.asarray(x, np.float64) for name, x in columns.items()})

    def get_columns(self, start: int = 0) -> Columns:
        """Return views of the rows from `start` on."""
        return {name: buffer[start : self.row_count] for name, buffer in self._buffers.items()}

    def get_last_row(self) -> dict[str, np.ndarray]:
        return {name: buffer[self.row_count - 1] for name, buffer in self._buffers.items()}

    def append_rows(self, columns: Columns) -> None:
        start = self.row_count
        end = start + len(next(iter(columns.values())))
        if end > len(self._buffers["loss"]):
            for name, buffer in self._buffers.items():
                self._buffers[name] = np.full((end + end // 2, *buffer.shape[1:]), np.nan)
                self._buffers[name][:start] = buffer[:start]
        self._write_columns(columns, start, end)
        self.row_count = end

    def update_last_row(self, values: dict[str, np.ndarray]) -> None:
        columns = {name: value[None] for name, value in values.items()}
        self._write_columns(columns, self.row_count - 1, self.row_count)

    def truncate(self, row_count: int) -> None:
        for buffer in self._buffers.values():
            buffer[row_count:] = np.nan
        self.row_count = row_count

    def _write_columns(self, columns: Columns, start: int, end: int) -> None:
        for name, values in columns.items():
            buffer = self._buffers.get(name)
            if buffer is not None and buffer.shape[1:] != values.shape[1:]:
                raise ValueError(
                    f"The metric {name!r} changed its shape from {buffer.shape[1:]} to "
                    f"{values.shape[1:]}: return one shape for each name, or use a new name."
                )
        for name, values in columns.items():
            if name not in self._buffers:
                self._buffers[name] = np.full(
                    (len(self._buffers["loss"]), *values.shape[1:]), np.nan
                )
            self._buffers[name][start:end] = values


@dataclasses.dataclass
class MetricAverager:
    """The mean of each metric over the samples since the last row. `learning_rate` is the last.

    Sums are sequential, so that they do not depend on how steps were grouped into dispatches.

    Attributes:
        totals: By name, the weighted sum and the sum of the weights, stacked on axis 0.
        last_loss: The loss of the last step.
    """

    totals: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    last_loss: float = float("nan")

    def add_steps(self, metrics: Columns, sample_counts: np.ndarray, finite_only: bool) -> None:
        totals = {}
        for name, values in metrics.items():
            terms = _weigh_values(name, values, sample_counts, finite_only)
            if name in self.totals and name != "learning_rate":
                terms[0] += self.totals[name]
            totals[name] = _sum_terms(name, terms)
        self.totals = totals

    def pop_row(self) -> Columns:
        """Return the means as one row, and start again."""
        totals, self.totals = self.totals, {}
        return {name: _divide_total(total)[None] for name, total in totals.items()}


def average_epochs(
    metrics: Columns, sample_counts: np.ndarray, epoch_length: int, finite_only: bool
) -> Columns:
    """Return one row for each of several complete epochs, exactly as `MetricAverager` would."""
    rows = {}
    for name, values in metrics.items():
        by_epoch = values.reshape(len(values) // epoch_length, epoch_length, *values.shape[1:])
        terms = _weigh_values(
            name, by_epoch.swapaxes(0, 1), sample_counts[:epoch_length], finite_only
        )
        rows[name] = _divide_total(_sum_terms(name, terms))
    return rows


@np.errstate(invalid="ignore", over="ignore")
def _weigh_values(
    name: str, values: np.ndarray, counts: np.ndarray, finite_only: bool
) -> np.ndarray:
    """Return, for each step, the weighted value and its weight."""
    terms = np.ones((len(values), 2, *values.shape[1:]))
    terms[:, 0] = values
    if name != "learning_rate":
        terms *= counts.reshape(-1, *[1] * values.ndim)
    return np.where(np.isfinite(values)[:, None], terms, 0) if finite_only else terms


@np.errstate(invalid="ignore", over="ignore")
def _sum_terms(name: str, terms: np.ndarray) -> np.ndarray:
    return terms[-1] if name == "learning_rate" else terms.cumsum(0)[-1]


@np.errstate(invalid="ignore")
def _divide_total(total: np.ndarray) -> np.ndarray:
    return np.asarray(total[0] / total[1])
