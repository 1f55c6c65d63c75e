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


@dataclasses.dataclass
class Model:
    """A model and its loss, without the arrays that training changes.

    Attributes:
        frozen: The arrays that training only reads: those of `params` by leaf index, and the
            frozen `nnx.Param`s.
        host_leaves: By leaf index, each leaf that is neither trained nor a JAX array.
    """

    loss_fn: Callable[..., Any]
    structure: Any
    frozen: tuple[dict[int, jax.Array], Tree]
    host_leaves: dict[int, Any]
    nnx_graph: Any
    nnx_filters: tuple[Any, ...]
    has_state: bool
    has_aux: bool
    batch_weight: Callable[[Tree], Any] | None

    def merge_variables(self, variables: Variables, device_frozen: Any = None) -> tuple[Tree, Tree]:
        """Return `params` and `model_state` in the form in which the user passed them.

        Frozen leaves are the caller's own objects, unless `device_frozen` replaces them.
        """
        frozen, nnx_params = device_frozen or self.frozen
        others = self.host_leaves | frozen if device_frozen else frozen | self.host_leaves
        leaves = self.structure.flatten_up_to(variables.weights)
        params = self.structure.unflatten([others.get(i, x) for i, x in enumerate(leaves)])
        nnx_state, model_state = variables.mutable
        if self.nnx_graph is not None:
            states = params, nnx_params, nnx_state
            params = sys.modules["flax.nnx"].merge(self.nnx_graph, *states, copy=True)
        return params, model_state

    def export_variables(self, variables: Variables, device_frozen: Any = None) -> Any:
        """Like `merge_variables`, with `params` in evaluation mode."""
        params, model_state = self.merge_variables(variables, device_frozen)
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
        self, variables: Variables, frozen: Any, batch: Tree, key: Any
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
) -> tuple[Model, Variables]:
    """Separate the arrays that training changes from the rest. The arguments are `fit`'s."""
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
    weights, frozen_leaves, host_leaves = parameters.split_tree(params, trainable)
    mutable = (
        parameters.convert_tree("params", nnx_state),
        parameters.convert_tree("model_state", model_state),
    )
    frozen = frozen_leaves, parameters.convert_tree("params", nnx_params)
    options = model_state is not None, bool(has_aux), batch_weight
    model = Model(loss_fn, trees.flatten(params)[1], frozen, host_leaves, graph, filters, *options)
    return model, Variables(weights, mutable)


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
