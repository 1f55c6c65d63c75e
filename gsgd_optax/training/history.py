"""The table of metrics, whose rows are weighted means over steps."""

from typing import Any

import numpy as np

Columns = dict[str, np.ndarray]  # Each array has a leading axis of rows or of steps.

_LAST_VALUE_NAMES = "learning_rate", "step"  # A row has the values of its last step.


class History:
    """Columns of equal length. A row without a value for a column has NaN there.

    Attributes:
        totals: For each metric, its weighted sum and the sum of the weights since the last row.
        last_means: The training metrics of the last row.
    """

    def __init__(self, *blocks: dict[str, Any]) -> None:
        self._buffers: Columns = {}
        self.row_count = self._capacity = 0
        self.totals: Columns = {}
        self.last_means: Columns = {}
        for block in blocks:
            if len(block["loss"]):
                self._append_rows({name: np.asarray(x, np.float64) for name, x in block.items()})

    def get_columns(self, start: int = 0) -> Columns:
        """Return views of the rows from `start` on."""
        buffers = self._buffers or {"loss": np.zeros(0)}
        return {name: buffer[start : self.row_count] for name, buffer in buffers.items()}

    @np.errstate(invalid="ignore", over="ignore")
    def add_steps(
        self, metrics: Columns, weights: np.ndarray, ends_row: np.ndarray, finite_only: bool
    ) -> None:
        """Average steps into rows. Those in `_LAST_VALUE_NAMES` are not averaged."""
        row_indices, row_count = np.cumsum(ends_row) - ends_row, int(ends_row.sum())
        sums = {}
        for name, values in metrics.items():
            terms = np.stack([values, np.ones_like(values)], 1)
            sums[name] = np.zeros((row_count + 1, *terms.shape[1:]))
            if name in _LAST_VALUE_NAMES:
                sums[name][row_indices] = terms
                continue
            terms *= weights.reshape(-1, *[1] * values.ndim)
            sums[name][0] = self.totals.get(name, 0)
            is_included = np.isfinite(values)[:, None] if finite_only else True
            # `add.at` is sequential, so sums do not depend on how the steps were dispatched.
            np.add.at(sums[name], row_indices, np.where(is_included, terms, 0))
        self.totals = {} if ends_row[-1] else {name: x[-1] for name, x in sums.items()}
        if row_count:
            self._append_means({name: x[:-1] for name, x in sums.items()})

    def close_row(self) -> None:
        """Append the means of the steps since the last row, if there are any."""
        totals, self.totals = self.totals, {}
        if totals:
            self._append_means({name: x[None] for name, x in totals.items()})

    def update_last_rows(self, columns: Columns) -> None:
        for name, values in columns.items():
            if name not in self._buffers:
                self._buffers[name] = np.full((self._capacity, *values.shape[1:]), np.nan)
            buffer = self._buffers[name]
            if buffer.shape[1:] != values.shape[1:]:
                raise ValueError(
                    f"The metric {name!r} changed its shape from {buffer.shape[1:]} to "
                    f"{values.shape[1:]}: return one shape for each name, or use a new name."
                )
            buffer[self.row_count - len(values) : self.row_count] = values

    def truncate_rows(self, row_count: int) -> None:
        for buffer in self._buffers.values():
            buffer[row_count:] = np.nan
        self.row_count, self.totals = row_count, {}

    @np.errstate(invalid="ignore")
    def _append_means(self, sums: Columns) -> None:
        means = {name: x[:, 0] / x[:, 1] for name, x in sums.items()}
        self._append_rows(means)
        self.last_means = {name: x[-1] for name, x in means.items() if name != "step"}

    def _append_rows(self, columns: Columns) -> None:
        self.row_count += len(columns["loss"])
        if self.row_count > self._capacity:
            self._capacity = self.row_count * 3 // 2
            for name, buffer in self._buffers.items():
                self._buffers[name] = np.full((self._capacity, *buffer.shape[1:]), np.nan)
                self._buffers[name][: len(buffer)] = buffer
        self.update_last_rows(columns)
