"""A jaxpr as one graph of values and operations, with its calls and loops inlined."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from jax.extend import core

from gsgd_optax.matrix.param_role import Shape

PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
# The parameter that holds each call's body, whose inputs are the last operands of the call.
_BODY_PARAMS = {
    **dict.fromkeys(("jit", "remat2", "scan", "shard_map"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "while": "body_jaxpr",
    "cond": "branches",
}

# A weight depends only on parameters and scalars, and an activation on the output of a layer.
Origin = Literal["weight", "activation", "other"]


@dataclass(eq=False, slots=True)
class Value:
    """An array. `consumers` has only the operations through which it receives a gradient."""

    shape: Shape
    origin: Origin = "other"
    producers: list["Operation"] = field(default_factory=list)
    consumers: list["Operation"] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True)
class Operation:
    name: str
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]


def build_graph(jaxpr: Any, inputs: list[Value]) -> set[Operation]:
    """Connect `inputs` to the outputs of `jaxpr`, and return the operations in between."""
    operations = find_upstream_operations(_inline_jaxpr(jaxpr, inputs))
    for value in {x for operation in operations for x in operation.inputs}.union(inputs):
        value.consumers = [x for x in value.consumers if x in operations]
    return operations


def find_upstream_operations(values: Iterable[Value]) -> set[Operation]:
    """The operations that the gradients of `values` pass through."""
    pending, found = list(values), set()
    while pending:
        for operation in pending.pop().producers:
            if operation not in found and operation.name != "stop_gradient":
                found.add(operation)
                pending += operation.inputs
    return found


def find_source(value: Value) -> Operation:
    """The operation that computes `value`, before any operations with a single input."""
    while value.producers and len(value.producers[0].inputs) == 1:
        value = value.producers[0].inputs[0]
    return value.producers[0] if value.producers else Operation("input", {}, [], [value])


def is_low_rank_product(operation: Operation) -> bool:
    """Whether two weights are multiplied into a larger one, as in a merged LoRA adapter."""
    size = operation.outputs[0].size
    return all(x.origin == "weight" and x.size < size for x in operation.inputs)


def _add_operation(name: str, inputs: list[Value], outputs: list[Value], params: Any) -> None:
    operation = Operation(name, params, inputs, outputs)
    origins = {x.origin for x in inputs if x.size > 1}
    if name in PRODUCTS or name == "gather":
        origins = {"weight" if is_low_rank_product(operation) else "activation"}
    elif name in ("broadcast_in_dim", "tile") and outputs[0].size > inputs[0].size:
        origins.discard("weight")
    for value in dict.fromkeys(inputs):
        value.consumers.append(operation)
    for value in outputs:
        value.producers.append(operation)
        if "activation" in origins or origins == {"weight"}:
            value.origin = "activation" if "activation" in origins else "weight"


def _inline_jaxpr(jaxpr: Any, inputs: list[Value]) -> list[Value]:
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read_value(var: Any) -> Value:
        value = None if isinstance(var, core.Literal) else values.get(var)
        return value or Value(getattr(var.aval, "shape", ()))

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read_value, equation.invars))
        results = [Value(getattr(var.aval, "shape", ())) for var in equation.outvars]
        if name in _BODY_PARAMS:
            bodies = equation.params[_BODY_PARAMS[name]]
            for body in bodies if name == "cond" else [bodies]:
                _inline_call(getattr(body, "jaxpr", body), operands, results, name)
        elif name in ("device_put", "optimization_barrier"):
            for operand, result in zip(operands, results, strict=True):
                _add_operation("copy", [operand], [result], {})
        else:
            _add_operation(name, operands, results, equation.params)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_value, jaxpr.outvars))


def _inline_call(body: Any, operands: list[Value], results: list[Value], name: str) -> None:
    """Connect a body to its call. A value whose rank differs between the two is scanned over."""

    def connect_values(source: Value, target: Value) -> bool:
        rank_change = len(target.shape) - len(source.shape)
        view = {-1: "unstack", 0: "copy", 1: "stack"}[rank_change]
        _add_operation(view, [source], [target], {"axis": 0})
        return rank_change == 0

    inputs = [Value(getattr(var.aval, "shape", ())) for var in body.invars]
    pairs = zip(operands[len(operands) - len(inputs) :], inputs, strict=True)
    unscanned_inputs = [inner for outer, inner in pairs if connect_values(outer, inner)]
    pairs = zip(_inline_jaxpr(body, inputs), results, strict=True)
    carry = [inner for inner, outer in pairs if connect_values(inner, outer)]
    if name in ("scan", "while"):
        for source, target in zip(reversed(carry), reversed(unscanned_inputs), strict=False):
            connect_values(source, target)
