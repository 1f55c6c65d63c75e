"""A compilation cache whose key is the traced computation.

`jax.jit` keys on the function object, so it would keep the old value of a variable that `loss_fn`
closes over. Here each `fit` call traces again, and compiles only if the trace is a new one.
"""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.sharding import Mesh

from gsgd_optax.core import trees
from gsgd_optax.training import jaxprs, sharding

# Nothing differentiates a finished trace, so these rules, new objects in each trace, are unused.
_CUSTOM_DERIVATIVE_CALLS = ("custom_jvp_call", "custom_vjp_call")


@dataclasses.dataclass(frozen=True, eq=False)
class IdentityKey:
    """Makes any value hashable: scalars and strings by value, and all else by identity."""

    value: Any

    def _get_key(self) -> Any:
        if isinstance(self.value, bool | int | float | complex | str):
            return type(self.value), self.value
        if inspect.ismethod(self.value):
            return id(self.value.__self__), id(self.value.__func__)
        return id(self.value)

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and self._get_key() == other._get_key()


@dataclasses.dataclass(frozen=True)
class _Computation:
    name: str
    key: Hashable
    donated_count: int
    jaxpr: Any = dataclasses.field(compare=False)


class CompiledFunction:
    """Like `jax.jit(function)`. Arrays that `function` closes over are passed as arguments."""

    def __init__(
        self, name: str, function: Callable[..., Any], mesh: Mesh | None, donate: bool = False
    ) -> None:
        """With `donate`, the first argument's buffers are reused for the result."""
        self._name, self._function, self._mesh, self._donate = name, function, mesh, donate
        self._traces: dict[Hashable, Callable[[list[Any]], Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:
            return self._function(*arguments)
        leaves, structure = trees.flatten(arguments)
        signature = structure, tuple([(x.shape, x.dtype) for x in leaves])
        call = self._traces.get(signature)
        if call is None:
            call = self._traces[signature] = self._trace(arguments)
        return call(leaves)

    def _trace(self, arguments: tuple[Any, ...]) -> Callable[[list[Any]], Any]:
        closed, output_type = jax.make_jaxpr(self._function, return_shape=True)(*arguments)
        count = len(jax.tree.leaves(arguments[0])) if self._donate else 0
        jaxpr, values = jaxprs.split_jaxpr(closed)
        compiled = _compile(_Computation(self._name, _make_jaxpr_key(jaxpr, {}), count, jaxpr))
        constants = [
            x if isinstance(x, jax.Array | jax.Ref) else sharding.put_on_mesh(self._mesh, x)
            for x in values
        ]
        unflatten = trees.flatten(output_type)[1].unflatten
        return lambda leaves: unflatten(compiled(leaves[:count], leaves[count:], constants))


@functools.lru_cache(maxsize=64)
def _compile(computation: _Computation) -> Callable[..., Any]:
    def evaluate_jaxpr(donated: list[Any], others: list[Any], constants: list[Any]) -> Any:
        return jax.core.eval_jaxpr(computation.jaxpr, constants, *donated, *others)

    evaluate_jaxpr.__name__ = computation.name
    return jax.jit(evaluate_jaxpr, donate_argnums=0)


def clear_cache() -> None:
    _compile.cache_clear()


def _make_jaxpr_key(jaxpr: Any, known_keys: dict[int, Hashable]) -> Hashable:
    """Return a value that is equal for two jaxprs only if they compute the same function."""
    indices: dict[Any, int] = {}

    def define_variables(variables: Any) -> Hashable:
        for variable in variables:
            indices.setdefault(variable, len(indices))
        return tuple(variable.aval for variable in variables)

    def make_operand_key(atom: Any) -> Hashable:
        return (
            (atom.aval, _make_array_key(atom.val)) if isinstance(atom, Literal) else indices[atom]
        )

    def make_parameter_key(value: Any) -> Hashable:
        if jaxprs.is_jaxpr(value):
            if id(value) not in known_keys:
                inner, constants = jaxprs.split_jaxpr(value)
                constant_keys = tuple(map(_make_array_key, constants))
                known_keys[id(value)] = _make_jaxpr_key(inner, known_keys), constant_keys
            return known_keys[id(value)]
        if type(value) is tuple:
            return tuple(map(make_parameter_key, value))
        return value if isinstance(value, Hashable) else IdentityKey(value)

    parts = [define_variables(jaxpr.constvars), define_variables(jaxpr.invars)]
    for equation in jaxpr.eqns:
        parameters = equation.params
        if equation.primitive.name in _CUSTOM_DERIVATIVE_CALLS:
            parameters = {"call_jaxpr": parameters["call_jaxpr"]}
        parts += [
            equation.primitive,
            tuple((name, make_parameter_key(value)) for name, value in parameters.items()),
            tuple(map(make_operand_key, equation.invars)),
            define_variables(equation.outvars),
        ]
    return *parts, tuple(map(make_operand_key, jaxpr.outvars))


def _make_array_key(value: Any) -> Hashable:
    if isinstance(value, jax.Array | jax.Ref):
        return IdentityKey(value)
    return hashlib.blake2b(np.asarray(value).tobytes(), digest_size=16).digest()
