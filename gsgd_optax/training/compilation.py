"""A compilation cache whose key is the lowered program.

`jax.jit` keys on the function object, so it would keep the old value of a variable that `loss_fn`
closes over. Here each `fit` call traces again, and compiles only if the program is a new one.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from gsgd_optax.core import trees
from gsgd_optax.training import sharding


class Program(NamedTuple):
    """A lowered function. `jitted(constants, *leaves)` returns the leaves of its output."""

    digest: str
    jitted: Callable[..., Any]
    constants: list[Any]
    output_structure: Any


@dataclasses.dataclass
class CompiledFunction:
    """Like `jax.jit(function)`. Arrays that `function` closes over are passed as arguments.

    Attributes:
        donate: Whether the buffers of the first argument are reused for the result.
    """

    name: str
    function: Callable[..., Any]
    mesh: Mesh | None = None
    donate: bool = False
    _programs: dict[Hashable, Program] = dataclasses.field(default_factory=dict)

    def __call__(self, *arguments: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:
            return self.function(*arguments)
        leaves, structure = trees.flatten(arguments)
        signature = structure, tuple([(x.shape, x.dtype) for x in leaves])
        program = self._programs.get(signature)
        if program is None:
            program = self._programs[signature] = self.lower_program(*arguments)
        return program.output_structure.unflatten(program.jitted(program.constants, *leaves))

    def lower_program(self, *arguments: Any) -> Program:
        closed, output_type = jax.make_jaxpr(self.function, return_shape=True)(*arguments)
        jaxpr = closed.jaxpr  # The cache must not keep the constants alive.
        constants = [
            x if isinstance(x, jax.Array | jax.Ref) else sharding.put_on_mesh(self.mesh, x)
            for x in closed.consts
        ]

        def evaluate_jaxpr(constants: list[Any], *leaves: Any) -> Any:
            return jax.core.eval_jaxpr(jaxpr, constants, *leaves)

        evaluate_jaxpr.__name__ = self.name
        donated = range(1, 1 + len(jax.tree.leaves(arguments[0]))) if self.donate else ()
        # Without its unused arguments, the text would not say which arguments the program reads.
        jitted = jax.jit(evaluate_jaxpr, donate_argnums=donated, keep_unused=True)
        text = jitted.lower(constants, *jax.tree.leaves(arguments)).as_text()
        digest = hashlib.sha256(f"{closed.in_avals}{text}".encode()).hexdigest()
        # The text refers to a Python callback only by its index.
        if "_callback" not in text and "host_transfer" not in text:
            jitted = _get_cache_entry(digest).setdefault("jitted", jitted)
        return Program(digest, jitted, constants, trees.flatten(output_type)[1])


@functools.lru_cache(maxsize=64)
def _get_cache_entry(digest: str) -> dict[str, Any]:
    """The entry holds the first function with this digest, which JAX may have compiled already."""
    return {}


clear_cache = _get_cache_entry.cache_clear
