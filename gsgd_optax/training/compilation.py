"""A compilation cache whose key is the lowered program.

`jax.jit` keys on the function object, so it would keep the old value of a variable that `loss_fn`
closes over. Here each `fit` call traces again, and compiles only if the program is a new one.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import Mesh

from gsgd_optax.core import trees
from gsgd_optax.training import sharding


@dataclasses.dataclass(frozen=True)
class Program:
    """A jitted function of `(donated, others, constants)`, which is compared by its StableHLO."""

    digest: str
    function: Callable[..., Any] = dataclasses.field(compare=False)


class CompiledFunction:
    """Like `jax.jit(function)`. Arrays that `function` closes over are passed as arguments."""

    def __init__(
        self, name: str, function: Callable[..., Any], mesh: Mesh | None, donate: bool = False
    ) -> None:
        """With `donate`, the first argument's buffers are reused for the result."""
        self._name, self._function, self._mesh, self._donate = name, function, mesh, donate
        self._traces: dict[Hashable, tuple[Program, list[Any], int, Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:
            return self._function(*arguments)
        leaves, structure = trees.flatten(arguments)
        signature = structure, tuple([(x.shape, x.dtype) for x in leaves])
        trace = self._traces.get(signature)
        if trace is None:
            trace = self._traces[signature] = self.lower(*arguments)
        program, constants, count, output_structure = trace
        outputs = program.function(leaves[:count], leaves[count:], constants)
        return output_structure.unflatten(outputs)

    def lower(self, *arguments: Any) -> tuple[Program, list[Any], int, Any]:
        """Return the program, its constants, the donated leaf count and the output's structure."""
        closed, output_type = jax.make_jaxpr(self._function, return_shape=True)(*arguments)
        jaxpr, leaves = closed.jaxpr, jax.tree.leaves(arguments)
        count = len(jax.tree.leaves(arguments[0])) if self._donate else 0
        constants = [
            x if isinstance(x, jax.Array | jax.Ref) else sharding.put_on_mesh(self._mesh, x)
            for x in closed.consts
        ]

        def evaluate_jaxpr(donated: list[Any], others: list[Any], constants: list[Any]) -> Any:
            return jax.core.eval_jaxpr(jaxpr, constants, *donated, *others)

        evaluate_jaxpr.__name__ = self._name
        # Without its unused arguments, the text would not say which arguments the program reads.
        jitted = jax.jit(evaluate_jaxpr, donate_argnums=0, keep_unused=True)
        text = jitted.lower(leaves[:count], leaves[count:], constants).as_text()
        program = Program(hashlib.sha256(f"{closed.in_avals}{text}".encode()).hexdigest(), jitted)
        # The text refers to a Python callback only by its index.
        if "_callback" not in text and "host_transfer" not in text:
            program = _get_cached_program(program)
        return program, constants, count, trees.flatten(output_type)[1]


@functools.lru_cache(maxsize=64)
def _get_cached_program(program: Program) -> Program:
    """Return the first of all equal programs, which `jax.jit` may have compiled already."""
    return program


def clear_cache() -> None:
    _get_cached_program.cache_clear()
