"""The one rule that says when a run has diverged."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gsgd_optax.training.data.chunk import Position
from gsgd_optax.training.result import DivergenceError
from gsgd_optax.training.run_state import RunState
from gsgd_optax.training.train_step import StepRecord, TrainState


class DivergenceRule:
    """A run diverges when its weights, loss or gradient stop being finite.

    A non-finite loss or gradient does not count if the optimizer handles it, unless the optimizer
    skips a whole epoch. Neither do weights that were infinite from the start, as in a mask.
    """

    def __init__(self, run: RunState, mesh: Mesh | None) -> None:
        self.traits = run.train_state.get_traits()
        self._last_finite_epoch = run.position.epoch - (run.position.epoch_step == 0)
        # NumPy reads CPU arrays without a copy, and needs no compilation.
        self._counts_on_host = mesh is None and jax.default_backend() == "cpu"
        self._initial_counts = self._start_count(run.train_state)()

    def start_weight_check(self, state: TrainState) -> Callable[[], bool]:
        """Return a function that waits for the weights, and says whether they are finite."""
        get_counts = self._start_count(state)
        return lambda: bool(np.all(get_counts() <= self._initial_counts))

    def check_steps(
        self, record: StepRecord, start: Position, epoch_length: int, check_weights: Any
    ) -> Exception | None:
        """Return the error of the first step that failed. `check_weights` is for the last step."""
        losses, traits = record.metrics["loss"], self.traits
        epochs, epoch_steps = np.divmod(start.epoch_step + np.arange(len(losses)), epoch_length)
        epochs, is_finite = start.epoch + epochs, np.isfinite(losses)
        finite_epochs = np.maximum.accumulate(np.where(is_finite, epochs, self._last_finite_epoch))
        if traits.skips_nonfinite_steps:
            has_failed = (epoch_steps == epoch_length - 1) & (finite_epochs < epochs)
        elif traits.rejects_nonfinite_steps:
            has_failed = np.zeros_like(is_finite)
        else:
            has_nan_gradient = np.isnan(record.metrics.get("grad_norm", 0))
            has_failed = ~is_finite | (has_nan_gradient & (not traits.zeroes_nan_gradients))
        has_failed[-1] |= check_weights is not None and not check_weights()
        if not has_failed.any():
            self._last_finite_epoch = finite_epochs[-1]
            return None
        index = int(has_failed.argmax())
        return make_divergence_error(start.advance_steps(index, epoch_length), losses[index])

    def find_diverged_runs(self, state: TrainState, epoch_losses: np.ndarray) -> np.ndarray:
        """Apply the rule to a whole epoch of parallel runs, which are on the first axis."""
        counts = jax.vmap(_count_nonfinite)(jax.tree.leaves(state.variables.weights))
        has_nonfinite_loss = ~np.isfinite(epoch_losses) & (not self.traits.rejects_nonfinite_steps)
        return has_nonfinite_loss | np.any(np.asarray(counts) > self._initial_counts, axis=1)

    def _start_count(self, state: TrainState) -> Callable[[], np.ndarray]:
        leaves = jax.tree.leaves(state.variables.weights)
        if self._counts_on_host:
            return lambda: np.array([x.size - np.count_nonzero(np.isfinite(x)) for x in leaves])
        counts = _count_nonfinite(leaves)
        return lambda: np.asarray(counts)


def make_divergence_error(position: Position, loss: float) -> DivergenceError:
    """`position` is that before the step whose loss, gradient or update was not finite."""
    return DivergenceError(
        f"Training diverged in epoch {position.epoch + 1}, at step {position.step + 1} (loss "
        f"{loss}). Check the data for NaN and the loss for overflow, or lower the learning "
        "rate or clip the gradients, if the optimizer has those options."
    )


@jax.jit
def _count_nonfinite(leaves: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.sum(~jnp.isfinite(x)) for x in leaves])
