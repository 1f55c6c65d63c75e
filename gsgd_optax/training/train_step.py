"""One optimizer step, as a pure function of the state and the batch."""

import collections
import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.tree_math import sum_tree
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import optimizer_state
from gsgd_optax.training.model import Metrics, Variables
from gsgd_optax.training.objective import ModelOutput, Objective, cast_like
from gsgd_optax.wrappers.accessors import eval_params
from gsgd_optax.wrappers.convergence import compute_projected_gradient_norm

CallOnBatch = Callable[[Callable[[Tree], Any]], Any]  # Applies a function to the step's batch.


class TrainState(NamedTuple):
    """All arrays that training changes.

    Attributes:
        variables: The model's arrays. The weights are the optimizer's, before `eval_params`.
        opt_state: The optimizer's state.
        multi_steps_loss: The mean loss of the batches whose gradients the optimizer accumulates.
        eval_mutable: If the optimizer averages the weights, the batch statistics of the average.
    """

    variables: Variables
    opt_state: optax.OptState
    multi_steps_loss: jax.Array | None = None
    eval_mutable: Tree = None

    def get_traits(self) -> optimizer_state.OptimizerTraits:
        return optimizer_state.get_traits(self.variables.weights, self.opt_state)

    def get_eval_variables(self) -> Variables:
        weights, mutable = self.variables
        if self.get_traits().has_eval_point:
            weights = eval_params(weights, self.opt_state)
        return Variables(weights, self.eval_mutable or mutable)

    def reset_eval_mutable(self) -> "TrainState":
        """Start the batch statistics of the averaged weights from those of the model."""
        mutable = self.variables.mutable
        has_statistics = any(map(trees.is_float, jax.tree.leaves(mutable)))
        is_needed = has_statistics and self.get_traits().averages_weights
        return self._replace(eval_mutable=mutable if is_needed else None)


def init_optimizer(optimizer: Any, weights: Tree) -> tuple[Any, jax.Array | None]:
    """Return the `opt_state` and `multi_steps_loss` of a `TrainState`."""
    opt_state = optimizer_state.init_state(optimizer, weights)
    if optimizer_state.count_pending_batches(opt_state) is None:
        return opt_state, None
    return opt_state, jnp.zeros([], trees.get_scalar_dtype(weights))


class Convergence(enum.IntEnum):
    """The tolerance that a step has met."""

    NONE = 0
    TOL = 1
    GRAD_TOL = 2


class StepRecord(NamedTuple):
    """What a step reports. `convergence` is None if the run has no tolerance."""

    metrics: Metrics
    weight: Any
    convergence: Any = None


def has_converged(previous_loss: Any, loss: Any, tol: float) -> Any:
    """Whether the loss changed by at most `tol` relative to itself."""
    return (abs(loss - previous_loss) <= tol * abs(loss)) & (abs(loss) < float("inf"))


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """One step is `run_model` and then `run_optimizer`, which can be compiled separately.

    Attributes:
        is_in_place: Whether the state is donated. There is then no earlier state to return to, so
            NaN gradients, and all those of a non-finite loss, are replaced by 0.
        logs_grad_norm: Whether the history has `grad_norm`. An in-place step always reports it.
        tol: The tolerance on the loss between steps, for the full batch only.
        grad_tol: The tolerance on the projected gradient's max-norm.
    """

    objective: Objective
    optimizer: Any
    is_in_place: bool = False
    logs_grad_norm: bool = False
    tol: float | None = None
    grad_tol: float | None = None

    @property
    def has_tolerance(self) -> bool:
        return self.tol is not None or self.grad_tol is not None

    def run_model(self, state: TrainState, key: Any, batch: Tree) -> ModelOutput:
        output = self.objective.compute_output(state.variables, key, batch, with_grads=True)
        if state.eval_mutable is None:
            return output
        averaged = self.objective.compute_output(state.get_eval_variables(), key, batch)
        return output._replace(eval_mutable=averaged.mutable)

    def run_optimizer(
        self,
        state: TrainState,
        output: ModelOutput,
        key: Any,
        call_on_batch: CallOnBatch,
        previous_loss: Any,
    ) -> tuple[TrainState, StepRecord]:
        """Apply `output` to `state`. Only an optimizer that evaluates the loss reads the batch."""

        def compute_loss(weights: Tree) -> Any:
            variables = state.variables._replace(weights=weights)
            return call_on_batch(lambda x: self.objective.compute_output(variables, key, x)).loss

        traits = state.get_traits()
        metrics = collections.OrderedDict(loss=output.loss) | output.metrics
        if self.logs_grad_norm or self.is_in_place:
            metrics["grad_norm"] = _compute_norm(output.grads)
        if self.is_in_place and not traits.tolerates_nonfinite_loss:
            is_finite = jnp.isfinite(output.loss)
            grads = jax.tree.map(lambda g: jnp.where(is_finite & (g == g), g, 0), output.grads)
            output = output._replace(grads=grads, loss=jnp.where(is_finite, output.loss, 0))
        new_state = self._apply_output(state, output, compute_loss)

        convergence: Any = jnp.int32(Convergence.NONE) if self.has_tolerance else None
        if self.tol is not None:
            is_converged = has_converged(previous_loss, metrics["loss"], self.tol)
            convergence = jnp.where(is_converged, jnp.int32(Convergence.TOL), convergence)
        if self.grad_tol is not None:
            # The run ends at the point whose gradient was tested, which some updates record.
            tested = new_state if traits.rejects_nonfinite_steps else state
            weights = state.variables.weights
            norm = compute_projected_gradient_norm(output.grads, weights, tested.opt_state)
            is_converged = norm <= self.grad_tol
            convergence = jnp.where(is_converged, jnp.int32(Convergence.GRAD_TOL), convergence)
            new_state = _select_state(is_converged, tested, new_state)
        learning_rate = optimizer_state.find_learning_rate(new_state.opt_state)
        if learning_rate is not None:
            metrics["learning_rate"] = learning_rate
        return new_state, StepRecord(metrics, output.weight, convergence)

    def _apply_output(
        self, state: TrainState, output: ModelOutput, compute_loss: Callable[[Tree], Any]
    ) -> TrainState:
        """An optimizer that accumulates gradients gets the mean loss of the same batches."""
        weights, loss, mean_loss = state.variables.weights, output.loss, state.multi_steps_loss
        if mean_loss is not None:
            count = optimizer_state.count_pending_batches(state.opt_state)
            share = 1 / (count + 1).astype(mean_loss.dtype)
            loss = jnp.where(count == 0, loss, mean_loss + share * (loss - mean_loss))
        updates, opt_state = optimizer_state.compute_updates(
            self.optimizer, output.grads, state.opt_state, weights, loss, compute_loss
        )
        if mean_loss is not None:
            is_skipped = optimizer_state.count_pending_batches(opt_state) == count
            mean_loss = jnp.where(is_skipped, mean_loss, loss)
        variables = Variables(optax.apply_updates(weights, updates), output.mutable)
        new_state = TrainState(variables, opt_state, mean_loss, output.eval_mutable)
        new_state = jax.tree.map(cast_like, new_state, state)
        if self.objective.model.batch_weight is None:
            return new_state
        return _select_state(output.weight > 0, new_state, state)


def _select_state(condition: Any, first: TrainState, second: TrainState) -> TrainState:
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(condition, x, y), first, second)


def _compute_norm(grads: Tree) -> jax.Array:
    squares = [jnp.sum(trees.abs_sq(g)) for g in jax.tree.leaves(trees.get_weights(grads))]
    return jnp.sqrt(sum_tree(optax.tree.cast(squares, float)))
