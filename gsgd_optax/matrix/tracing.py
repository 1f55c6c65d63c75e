"""Reading each parameter's role from its uses in the jaxpr of the loss."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.matrix import dataflow
from gsgd_optax.matrix.axis_tracking import Factor
from gsgd_optax.matrix.dataflow import Operation, Value
from gsgd_optax.matrix.fused_kernels import add_split, find_split
from gsgd_optax.matrix.param_role import ParamRole, Shape
from gsgd_optax.matrix.param_uses import VECTOR, classify_uses, is_layer
from gsgd_optax.matrix.role_inference import get_trained_shape
from gsgd_optax.matrix.roles import infer_roles, split_model


def trace_roles(loss: Callable[..., Any], params: Tree, *args: Any) -> Tree:
    r"""Find the role of each leaf $W$ from how the loss uses it. Pass the result as `roles=`.

    A leaf in a product $xW$ is a matrix, or a head if no layer follows it. A leaf whose rows are
    looked up is an embedding, and one that is only used element-wise is a vector. Any other leaf
    keeps the role that is inferred from its name and shape. `loss(params, *args)` is traced and
    never run, so every array may be a `jax.ShapeDtypeStruct`.

    Args:
        loss: A function that returns the loss, or a tuple that starts with it.
        params: Any pytree of weights, or an NNX model.
        *args: The other arguments of `loss`. Leaves that are not arrays are passed as they are.

    Examples:
        >>> def loss(params, tokens):
        ...     gate, up = jnp.split(params["a"][tokens] @ params["b"].T, 2, axis=-1)
        ...     return jnp.sum((jnp.tanh(gate) * up) @ params["c"])
        >>> params = {"a": jnp.ones((9, 4)), "b": jnp.ones((12, 4)), "c": jnp.ones((6, 2))}
        >>> gx.describe_params(params, gx.trace_roles(loss, params, jnp.arange(3)))
        path  shape    role       fan-in  fan-out  batch  source
        a     (9, 4)   embedding  9       4        1      traced
        b     (12, 4)  matrix     4       6        2      traced
        c     (6, 2)   head       6       2        1      traced
    """
    if not callable(loss):
        raise TypeError(
            f"loss must be a function, got {type(loss).__name__}: call "
            "trace_roles(loss, params, *args)."
        )
    params, other_state, merge_model = split_model(params)
    leaves, structure = trees.flatten((params, other_state, args))
    indices = [i for i, x in enumerate(leaves) if hasattr(x, "shape") and not isinstance(x, type)]

    def compute_loss(*arrays: Any) -> Any:
        traced = dict(zip(indices, arrays, strict=True))
        *model, args = structure.unflatten(traced.get(i, x) for i, x in enumerate(leaves))
        result = loss(merge_model(*model), *args)
        return result[0] if isinstance(result, tuple) else result

    jaxpr = jax.make_jaxpr(compute_loss)(*(leaves[index] for index in indices))
    if not jaxpr.out_avals:
        raise ValueError("loss must return an array, got none: add its return statement.")
    inferred_roles, role_structure = trees.flatten(infer_roles(params))
    values = [Value(getattr(x, "shape", ())) for x in leaves]
    for value in values[: len(inferred_roles)]:
        value.origin = "weight"
    operations = dataflow.build_graph(jaxpr.jaxpr, [values[index] for index in indices])
    layer_inputs = (x for layer in filter(is_layer, operations) for x in layer.inputs)
    hidden_operations = dataflow.find_upstream_operations(layer_inputs)
    return role_structure.unflatten(
        _trace_leaf(value, get_trained_shape(x), role, hidden_operations)
        for x, value, role in zip(leaves, values, inferred_roles, strict=False)
    )


def _trace_leaf(
    value: Value, shape: Shape, inferred: ParamRole, hidden_operations: set[Operation]
) -> ParamRole:
    """One role from all the uses of a leaf. A product or a lookup overrides other uses."""
    if not value.consumers or 0 in shape:
        return inferred
    layout = [[Factor(axis, length, length)] for axis, length in enumerate(shape)]
    uses = list(classify_uses(value, layout, shape)) if len(shape) > 1 else []
    products = {operation: role for operation, role in uses if role and role.kind == "matrix"}
    lookups = [role for _, role in uses if role and role.kind == "embedding"]
    if lookups and (products or inferred.kind != "vector"):  # An expert's bias is looked up too.
        return replace(lookups[0], is_tied=bool(products))
    if not products:
        return VECTOR if all(role for _, role in uses) else inferred
    role = next(iter(products.values()))
    if hidden_operations.isdisjoint(products):
        return replace(role, kind="head", split_axis=None, split_sizes=())
    return add_split(role, find_split(value, layout, list(products)))
