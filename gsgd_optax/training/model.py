"""A user's model and loss, as a function of arrays."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import modes, parameters
from gsgd_optax.training.data.chunk import count_samples
from gsgd_optax.training.data.conversion import is_instance_of

Metrics = dict[str, Any]


class Variables(NamedTuple):
    """The arrays of a model that training changes."""

    weights: Tree  # The trained arrays, with None at every other leaf of params.
    mutable: Tree  # An NNX model's variables other than params, and the user's model_state.


class FrozenArrays(NamedTuple):
    """The arrays of a model that training only reads."""

    leaves: dict[int, jax.Array]
    nnx_params: Tree


@dataclasses.dataclass(frozen=True)
class Model:
    """Everything about a model and its loss that is not an array."""

    loss_fn: Callable[..., Any]
    layout: parameters.TreeLayout
    nnx_graph: Any
    nnx_filters: tuple[Any, ...]
    has_state: bool
    has_aux: bool
    batch_weight: Callable[[Tree], Any] | None

    def merge_variables(
        self, variables: Variables, frozen: FrozenArrays, prefers_host: bool = False
    ) -> tuple[Tree, Tree]:
        """Return `params` and `model_state` in the form in which the user passed them."""
        nnx_state, model_state = variables.mutable
        params = self.layout.merge(variables.weights, frozen.leaves, prefers_host)
        if self.nnx_graph is not None:
            states = params, frozen.nnx_params, nnx_state
            params = sys.modules["flax.nnx"].merge(self.nnx_graph, *states, copy=True)
        return params, model_state

    def export_variables(self, variables: Variables, frozen: FrozenArrays) -> tuple[Tree, Tree]:
        """Return `params` in evaluation mode, and `model_state`."""
        params, model_state = self.merge_variables(variables, frozen, prefers_host=True)
        return modes.enter_evaluation_mode(params), model_state

    def compute_batch_weight(self, batch: Tree) -> jax.Array:
        """Return `batch_weight(batch)` or the sample count, and NaN for an invalid weight."""
        weight = jnp.asarray((self.batch_weight or count_samples)(batch), float)
        if weight.ndim:
            raise ValueError(
                f"batch_weight must return one number, got shape {weight.shape}: return the sum "
                "over the batch, such as mask.sum()."
            )
        if self.batch_weight is None:
            return weight
        return jnp.where((weight >= 0) & (weight < jnp.inf), weight, jnp.nan)

    def compute_loss(
        self, variables: Variables, frozen: FrozenArrays, batch: Tree, key: Any
    ) -> tuple[jax.Array, tuple[Tree, Metrics]]:
        """Return one batch's loss, the new `variables.mutable` and the user's metrics."""
        params, model_state = self.merge_variables(variables, frozen)
        arguments = (params, model_state, batch, key) if self.has_state else (params, batch)
        loss, model_state, metrics = self._unpack_output(self.loss_fn(*arguments))
        if not jnp.isscalar(loss) or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
            raise ValueError(
                f"loss_fn must return one real scalar, got {jax.tree.map(jax.typeof, loss)}: "
                "return the mean over the batch, or pass has_aux=True to return (loss, metrics)."
            )
        nnx_state = None
        if self.nnx_graph is not None:
            nnx_state = sys.modules["flax.nnx"].split(params, *self.nnx_filters)[-1]
        return loss, ((nnx_state, model_state), _flatten_metrics(metrics))

    def _unpack_output(self, output: Any) -> tuple[Any, Tree, Any]:
        names = ["model_state"] * self.has_state + ["metrics"] * self.has_aux
        if not names:
            return output, None, {}
        values = output if isinstance(output, tuple) else (output,)
        if len(names) == len(values) == 2 and isinstance(values[1], tuple):
            values = values[0], *values[1]
        if len(values) != len(names) + 1:
            expected = names[0] if len(names) == 1 else "(model_state, metrics)"
            options = ["model_state"] * self.has_state + ["has_aux=True"] * self.has_aux
            raise ValueError(
                f"With {' and '.join(options)}, loss_fn must return (loss, {expected})."
            )
        return values[0], values[1] if self.has_state else None, values[-1] if self.has_aux else {}


def split_model(
    loss_fn: Callable[..., Any],
    params: Tree,
    model_state: Tree,
    trainable: Any,
    has_aux: bool,
    batch_weight: Callable[[Tree], Any] | None,
) -> tuple[Model, Variables, FrozenArrays]:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function (params, batch) -> loss, got {loss_fn!r}")
    if batch_weight is not None and not callable(batch_weight):
        raise TypeError(f"batch_weight must be a function of the batch, got {batch_weight!r}")
    params = modes.leave_evaluation_mode(params)
    graph = nnx_params = nnx_state = None
    filters: tuple[Any, ...] = ()
    if is_instance_of(params, "flax.nnx", "Module"):
        nnx = sys.modules["flax.nnx"]
        filters = parameters.make_nnx_filter(params, trainable), nnx.Param, ...
        graph, params, nnx_params, nnx_state = nnx.split(params, *filters)
        trainable = True
    layout, weights, frozen_leaves = parameters.split_tree(params, trainable)
    mutable = (
        parameters.convert_tree("params", nnx_state),
        parameters.convert_tree("model_state", model_state),
    )
    frozen = FrozenArrays(frozen_leaves, parameters.convert_tree("params", nnx_params))
    has_state = model_state is not None
    model = Model(loss_fn, layout, graph, filters, has_state, bool(has_aux), batch_weight)
    return model, Variables(weights, mutable), frozen


def _flatten_metrics(metrics: Any) -> Metrics:
    if not isinstance(metrics, Mapping):
        raise TypeError(
            "With has_aux=True, metrics must be a dict such as {'accuracy': accuracy}, got a "
            f"{type(metrics).__name__}."
        )
    flattened = {}
    for path, value in trees.index_by_path(dict(metrics)).items():
        name = trees.format_path(path)
        if isinstance(value, str) or jnp.iscomplexobj(value):
            raise TypeError(f"metrics[{name!r}] must be a real number or array, got {value!r}")
        is_reserved = name in ("loss", "grad_norm", "learning_rate", "step")
        flattened[f"train_{name}" if is_reserved else name] = jnp.asarray(value, float)
    return flattened
