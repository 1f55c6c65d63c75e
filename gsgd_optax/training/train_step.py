"""One optimizer step, and the conditions that end a run after it."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import multi_steps, optimizer_state
from gsgd_optax.training.gradients import BatchMeans, Objective
from gsgd_optax.training.model import FrozenArrays, Metrics, Variables
from gsgd_optax.wrappers.accessors import eval_params
from gsgd_optax.wrappers.convergence import (
    compute_projected_gradient_norm,
    rejects_nonfinite_steps,
)

CallOnBatch = Callable[[Callable[[Tree], Any]], Any]


class TrainState(NamedTuple):
    """All arrays that training changes. The weights are the optimizer's, before `eval_params`."""

    variables: Variables
    opt_state: optax.OptState
    multi_steps_loss: jax.Array | None

    def get_eval_variables(self) -> Variables:
        return self.variables._replace(weights=eval_params(self.variables.weights, self.opt_state))


class Status(enum.IntEnum):
    """Whether a run continues. Of two conditions, the one with the higher value is reported."""

    RUNNING = 0
    TOL = 1
    GRAD_TOL = 2
    DIVERGED = 3


class Monitor(NamedTuple):
    """The state of the stopping conditions. It stays on the device between dispatches."""

    status: Any
    previous_loss: Any
    epoch_has_finite_loss: Any

    def report(self, status: Status, condition: Any) -> "Monitor":
        raised = jnp.where(condition, jnp.int32(status), jnp.int32(Status.RUNNING))
        return self._replace(status=jnp.maximum(self.status, raised))


def has_converged(previous_loss: Any, loss: Any, tol: float) -> Any:
    """Whether the loss changed by at most `tol` relative to itself."""
    return (abs(loss - previous_loss) <= tol * abs(loss)) & (abs(loss) < float("inf"))


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """The step function and its static options.

    Attributes:
        is_in_place: Whether the state is donated. There is then no earlier state to return to, so
            non-finite gradients are replaced by 0 before they reach it.
        logs_grad_norm: Whether the metrics include `grad_norm`.
        tol: The tolerance on the loss between steps, for the full batch only.
        grad_tol: The tolerance on the projected gradient's max-norm.
    """

    objective: Objective
    is_in_place: bool = False
    logs_grad_norm: bool = False
    tol: float | None = None
    grad_tol: float | None = None

    def __call__(
        self,
        optimizer: Any,
        state: TrainState,
        frozen: FrozenArrays,
        monitor: Monitor,
        call_on_batch: CallOnBatch,
        key: Any,
        ends_epoch: Any,
    ) -> tuple[TrainState, Monitor, Metrics]:
        def evaluate(weights: Tree, with_grads: bool) -> tuple[Tree, BatchMeans]:
            arguments = state.variables._replace(weights=weights), frozen, key, with_grads
            return call_on_batch(functools.partial(self.objective.evaluate, *arguments))

        weights = state.variables.weights
        mutable, (loss, metrics, grads) = evaluate(weights, True)
        metrics = {"loss": loss, **metrics}
        grad_norm = _compute_norm(grads)  # XLA removes it if it is unused.
        if self.logs_grad_norm:
            metrics["grad_norm"] = grad_norm

        is_finite = jnp.isfinite(loss)
        monitor = self._check_loss(monitor, loss, state.opt_state, ends_epoch)
        if self.is_in_place and not tolerates_nonfinite_loss(state.opt_state):
            if not optimizer_state.zeroes_nan_gradients(state.opt_state):
                monitor = monitor.report(Status.DIVERGED, jnp.isnan(grad_norm))
            grads = jax.tree.map(lambda g: jnp.where(is_finite & (g == g), g, 0), grads)
            loss = jnp.where(is_finite, loss, 0)

        def apply_gradients() -> TrainState:
            mean_loss = multi_steps.add_to_mean_loss(state.multi_steps_loss, loss, state.opt_state)
            updates, opt_state = optimizer_state.compute_updates(
                optimizer,
                grads,
                state.opt_state,
                weights,
                mean_loss,
                lambda point: evaluate(point, False)[1].loss,
            )
            committed_loss = multi_steps.commit_mean_loss(
                state.multi_steps_loss, mean_loss, state.opt_state, opt_state
            )
            variables = Variables(optax.apply_updates(weights, updates), mutable)
            return jax.tree.map(
                _match_dtype, TrainState(variables, opt_state, committed_loss), state
            )

        if self.grad_tol is None:
            new_state = apply_gradients()
        else:
            new_state, is_converged = self._apply_unless_converged(
                apply_gradients, grads, state, self.grad_tol
            )
            monitor = monitor.report(Status.GRAD_TOL, is_converged)
        learning_rate = optimizer_state.find_learning_rate(new_state.opt_state)
        if learning_rate is not None:
            metrics["learning_rate"] = learning_rate
        return new_state, monitor, metrics

    def _check_loss(self, monitor: Monitor, loss: Any, opt_state: Any, ends_epoch: Any) -> Monitor:
        is_finite = jnp.isfinite(loss)
        if optimizer_state.skips_nonfinite_steps(opt_state):
            has_finite_loss = monitor.epoch_has_finite_loss | is_finite
            monitor = monitor.report(Status.DIVERGED, ends_epoch & ~has_finite_loss)
            monitor = monitor._replace(epoch_has_finite_loss=has_finite_loss & ~ends_epoch)
        elif not rejects_nonfinite_steps(opt_state):
            monitor = monitor.report(Status.DIVERGED, ~is_finite)
        if self.tol is not None:
            loss = loss.astype(monitor.previous_loss.dtype)
            monitor = monitor.report(
                Status.TOL, has_converged(monitor.previous_loss, loss, self.tol)
            )
            monitor = monitor._replace(previous_loss=loss)
        return monitor

    def _apply_unless_converged(
        self,
        apply_gradients: Callable[[], TrainState],
        grads: Tree,
        state: TrainState,
        grad_tol: float,
    ) -> tuple[TrainState, jax.Array]:
        """Return a state whose `eval_params` is the point at which the gradient was tested."""
        weights = state.variables.weights
        if rejects_nonfinite_steps(state.opt_state):  # The update records its best point.
            state = apply_gradients()
            norm = compute_projected_gradient_norm(grads, weights, state.opt_state)
            return state, norm <= grad_tol
        norm = compute_projected_gradient_norm(grads, weights, state.opt_state)
        is_converged = norm <= grad_tol
        return jax.lax.cond(is_converged, lambda: state, apply_gradients), is_converged


def tolerates_nonfinite_loss(opt_state: Any) -> bool:
    return optimizer_state.skips_nonfinite_steps(opt_state) or rejects_nonfinite_steps(opt_state)


def _compute_norm(grads: Tree) -> jax.Array:
    squares = [jnp.sum(trees.abs_sq(g)) for g in jax.tree.leaves(trees.get_weights(grads))]
    return jnp.sqrt(sum(square.astype(float) for square in squares))


def _match_dtype(new: Any, old: jax.Array) -> jax.Array:
    return new if trees.is_key(old) else trees.cast(new, old.dtype)
