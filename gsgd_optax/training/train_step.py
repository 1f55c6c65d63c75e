"""One optimizer step, as a pure function of the state and the batch."""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import optimizer_state
from gsgd_optax.training.model import FrozenArrays, Metrics, Variables
from gsgd_optax.training.objective import Evaluation, Objective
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

    def replace_mutable(self, mutable: Tree) -> "TrainState":
        """Return the state with `mutable` as its only model state so far."""
        has_statistics = any(map(trees.is_float, jax.tree.leaves(mutable)))
        return self._replace(
            variables=self.variables._replace(mutable=mutable),
            eval_mutable=mutable if has_statistics and self.get_traits().averages_weights else None,
        )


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
    """The step function and its static options.

    Attributes:
        is_in_place: Whether the state is donated. There is then no earlier state to return to, so
            non-finite gradients are replaced by 0 before they reach it.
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
    is_separable: ClassVar[bool] = True  # Whether a call is `evaluate` and then `update`.

    @property
    def has_tolerance(self) -> bool:
        return self.tol is not None or self.grad_tol is not None

    def evaluate(
        self, state: TrainState, frozen: FrozenArrays, key: Any, batch: Tree
    ) -> tuple[Evaluation, Tree]:
        """The model's part of the step. It also returns the new `eval_mutable`."""
        evaluation = self.objective.evaluate(state.variables, frozen, key, True, batch)
        if state.eval_mutable is None:
            return evaluation, None
        averaged = self.objective.evaluate(state.get_eval_variables(), frozen, key, False, batch)
        return evaluation, averaged.mutable

    def update(
        self,
        state: TrainState,
        evaluations: tuple[Evaluation, Tree],
        compute_loss: Callable[[Tree], Any],
        previous_loss: Any,
    ) -> tuple[TrainState, StepRecord]:
        """The optimizer's part of the step. `compute_loss(weights)` is the loss of the batch."""
        (mutable, weight, loss, metrics, grads), eval_mutable = evaluations
        weights, traits = state.variables.weights, state.get_traits()
        metrics = collections.OrderedDict(loss=loss) | metrics
        if self.logs_grad_norm or self.is_in_place:
            metrics["grad_norm"] = _compute_norm(grads)
        if self.is_in_place and not traits.tolerates_nonfinite_loss:
            is_finite = jnp.isfinite(loss)
            grads = jax.tree.map(lambda g: jnp.where(is_finite & (g == g), g, 0), grads)
            loss = jnp.where(is_finite, loss, 0)

        new_state = self._apply_gradients(state, grads, loss, compute_loss)
        variables = new_state.variables._replace(mutable=mutable)
        new_state = new_state._replace(variables=variables, eval_mutable=eval_mutable)
        new_state = jax.tree.map(_match_dtype, new_state, state)
        if self.objective.model.batch_weight is not None:
            new_state = _select_state(weight > 0, new_state, state)

        convergence: Any = jnp.int32(Convergence.NONE) if self.has_tolerance else None
        if self.tol is not None:
            is_converged = has_converged(previous_loss, metrics["loss"], self.tol)
            convergence = jnp.where(is_converged, jnp.int32(Convergence.TOL), convergence)
        if self.grad_tol is not None:
            # The run ends at the point whose gradient was tested, which some updates record.
            tested = new_state if traits.rejects_nonfinite_steps else state
            norm = compute_projected_gradient_norm(grads, weights, tested.opt_state)
            is_converged = norm <= self.grad_tol
            convergence = jnp.where(is_converged, jnp.int32(Convergence.GRAD_TOL), convergence)
            new_state = _select_state(is_converged, tested, new_state)
        learning_rate = optimizer_state.find_learning_rate(new_state.opt_state)
        if learning_rate is not None:
            metrics["learning_rate"] = learning_rate
        return new_state, StepRecord(metrics, weight, convergence)

    def __call__(
        self, state: TrainState, frozen: Any, key: Any, call_on_batch: CallOnBatch, last_loss: Any
    ) -> tuple[TrainState, StepRecord]:
        def compute_loss(weights: Tree) -> Any:
            arguments = state.variables._replace(weights=weights), frozen, key, False
            return call_on_batch(functools.partial(self.objective.evaluate, *arguments)).loss

        evaluations = call_on_batch(functools.partial(self.evaluate, state, frozen, key))
        return self.update(state, evaluations, compute_loss, last_loss)

    def _apply_gradients(
        self, state: TrainState, grads: Tree, loss: Any, compute_loss: Callable[[Tree], Any]
    ) -> TrainState:
        """An optimizer that accumulates gradients gets the mean loss of the same batches."""
        weights, mean_loss = state.variables.weights, state.multi_steps_loss
        if mean_loss is not None:
            count = optimizer_state.count_pending_batches(state.opt_state)
            share = 1 / (count + 1).astype(mean_loss.dtype)
            loss = jnp.where(count == 0, loss, mean_loss + share * (loss - mean_loss))
        updates, opt_state = optimizer_state.compute_updates(
            self.optimizer, grads, state.opt_state, weights, loss, compute_loss
        )
        if mean_loss is not None:
            is_skipped = optimizer_state.count_pending_batches(opt_state) == count
            mean_loss = jnp.where(is_skipped, mean_loss, loss)
        return TrainState(
            Variables(optax.apply_updates(weights, updates), None), opt_state, mean_loss
        )


def _select_state(condition: Any, first: TrainState, second: TrainState) -> TrainState:
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(condition, x, y), first, second)


def _compute_norm(grads: Tree) -> jax.Array:
    squares = [jnp.sum(trees.abs_sq(g)) for g in jax.tree.leaves(trees.get_weights(grads))]
    return jnp.sqrt(sum(square.astype(float) for square in squares))


def _match_dtype(new: Any, old: jax.Array) -> jax.Array:
    return new if trees.is_key(old) else trees.cast(new, old.dtype)
