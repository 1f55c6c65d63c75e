"""The value passed between stages: the raw gradient and the terms written so far."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Set
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from gsgd_optax.core import sharding, tree_math, trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.core.validation import Scalar

OPEN_CHAIN_MESSAGE = (
    "These updates come from a chain of gsgd stages that is still open. End the stages with "
    "gx.lr_schedule(...) or gx.combine_moments(), and move any ordinary optax transform or wrapper "
    "before the first stage or after that closing one. To transform w⊙m, use gx.map_direction."
)
_EXAMPLE_WRITERS = {"v": "ema_second_moment", "m": "ema_first_moment", "mean": "ema_first_moment"}


class DeferredTerm(abc.ABC):
    """A direction that is held in another layout until `get_direction` reads it."""

    @abc.abstractmethod
    def resolve_term(self, context: "UpdateContext") -> Tree: ...


class Step(NamedTuple):
    r"""What `lr_schedule` passes to the functions of `add_step_term` and `map_step`.

    Attributes:
        learning_rate: $\alpha_k$, after the policy.
        params: $W_k$.
        direction: $T(w \odot m)$.
        value: The step so far, which starts as $-\alpha_k\,T(w \odot m)$.
        count: $k$.
        context: The context after all stages.
    """

    learning_rate: Scalar
    params: Tree
    direction: Tree
    value: Tree
    count: jax.Array  # type: ignore[assignment]
    context: "UpdateContext"


class StepRule(NamedTuple):
    """A function from a `Step` to its new value. See `stages/step.py` for the phases."""

    stage_name: str
    phase: str
    function: Callable[[Step], Tree]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class UpdateContext:
    r"""The terms of $W \leftarrow W - \alpha\,T(w \odot m) + \beta\,(W - W_{prev})$ in one step.

    Its trees have the structure of the params, hold float32 or wider, and have None at leaves that
    are not trained. A term that no stage has written is None.

    Attributes:
        g: The gradient. It is zero at a leaf whose gradient was None.
        params: $W_k$, or None if `update` received none.
        v: The second moment.
        w: The elementwise preconditioner.
        m: The first moment.
        mean: The moving average behind `m`, without bias correction.
        extra_args: The extra keyword arguments of `update`.
        skipped: True at each weight whose gradient was None.
        writers: For each term written so far, the name of the stage that wrote it.

    Examples:
        >>> double = gx.extend.make_stateless_stage("double", lambda c: c.write(m=2 * c.g))
        >>> opt = optax.chain(double, gx.lr_schedule(1.0))
        >>> print(opt.update(3.0, opt.init(0.0))[0])
        -6.0
    """

    g: Tree
    params: Tree
    skipped: Tree
    input_grads: Tree  # As the caller passed them. With input_params, they shape the updates.
    input_params: Tree
    v: Tree = None
    w: Tree = None
    m: Tree = None
    mean: Tree = None
    direction: Tree = None  # T(w⊙m), once a direction transform has run.
    heavy_ball: Any = None
    leaf_scales: Tree = None  # The factor c in the direction, which broadcasts to each leaf.
    step_rules: tuple[StepRule, ...] = ()
    extra_args: Mapping[str, Any] = dataclasses.field(default_factory=lambda: MappingProxyType({}))
    stage_names: tuple[str, ...] = ()  # The stages so far. The last one is running.
    writers: Mapping[str, str] = dataclasses.field(default_factory=lambda: MappingProxyType({}))
    read_terms: Set[str] = frozenset()
    layout: Any = None  # The StackLayout of g and the terms, if they are stacked.

    @classmethod
    def from_gradients(cls, grads: Tree, params: Tree, stored: Tree = None) -> "UpdateContext":
        """Start a step. Without `params`, the `stored` state tells which leaves are weights."""
        template = next((tree for tree in (params, stored) if tree is not None), grads)
        aligned = trees.align_gradients(grads, template)
        weights = trees.get_weights(template)

        def convert_gradient(weight: jax.Array, g: Any) -> jax.Array:
            if g is None:
                return sharding.full_like(weight, 0, weight.dtype)
            dtype = trees.get_working_dtype(g) if trees.is_float(g) else weight.dtype
            return trees.cast(g, trees.promote_dtypes(dtype, weight.dtype))

        return cls(
            g=jax.tree.map(convert_gradient, weights, aligned),
            params=None if params is None else weights,
            skipped=jax.tree.map(lambda _, g: g is None, weights, aligned),
            input_grads=grads if params is None else aligned,
            input_params=params,
        )

    def make_inner_context(self, g: Tree, layout: Any = None) -> "UpdateContext":
        """A context with no terms, for stages that a stage runs on the gradient `g`."""
        skipped = self.skipped if layout is None else layout.stack_skipped()
        inputs = skipped, self.input_grads, self.input_params
        return UpdateContext(g, self.params, *inputs, stage_names=self.stage_names, layout=layout)

    @property
    def stage_name(self) -> str:
        return self.stage_names[-1]

    def write(self, **terms: Any) -> "UpdateContext":
        """Return a context with `v`, `w`, `m` or another term set. Each is written once."""
        for name in terms:
            if name in self.writers:
                raise ValueError(
                    f"{self.stage_name} writes {name}, which {self.writers[name]} has already "
                    "written: remove one of the two."
                )
        writers = MappingProxyType({**self.writers, **dict.fromkeys(terms, self.stage_name)})
        return dataclasses.replace(self.replace(**terms), writers=writers)

    def replace(self, **terms: Any) -> "UpdateContext":
        """Return a context with new values for terms that are already set."""
        late_terms = terms.keys() & {"g", "v", "w", "m"}
        if late_terms and "direction" in self.writers:
            raise ValueError(
                f"{self.stage_name} sets {min(late_terms)} after {self.writers['direction']} has "
                f"formed the direction: move it before {self.writers['direction']}."
            )
        return dataclasses.replace(self, **terms)

    def write_direction(self, direction: Tree) -> "UpdateContext":
        r"""Return a context whose direction, $w \odot m$ at first, is replaced."""
        writers = MappingProxyType({"direction": self.stage_name, **self.writers})
        return dataclasses.replace(self, direction=direction, writers=writers)

    def add_step_term(
        self, term: Callable[[Step], Tree], *, has_momentum: bool = True
    ) -> "UpdateContext":
        """Return a context whose step also holds `term(step)`, which may be None at a leaf.

        With `has_momentum=False` the term is added to the finished step, so that `heavy_ball` does
        not repeat it.
        """

        def add_term(step: Step) -> Tree:
            return jax.tree.map(lambda s, x: s if x is None else s + x, step.value, term(step))

        return self._add_step_rule("descent" if has_momentum else "finished", add_term)

    def map_step(self, function: Callable[[Step], Tree]) -> "UpdateContext":
        """Return a context whose step, with its terms and momentum, becomes `function(step)`."""
        return self._add_step_rule("map", function)

    def _add_step_rule(self, phase: str, function: Callable[[Step], Tree]) -> "UpdateContext":
        rule = StepRule(self.stage_name, phase, function)
        return dataclasses.replace(self, step_rules=(*self.step_rules, rule))

    def require(self, term: str) -> Tree:
        """Return `params`, `v`, `m` or `mean`, or raise an error that says how to provide it."""
        if term == "params":
            if self.input_params is None:
                raise ValueError(
                    f"{self.stage_name} needs params: call update(grads, state, params)"
                )
        elif term not in self.writers:
            raise ValueError(
                f"{self.stage_name} needs {term}: add gx.{_EXAMPLE_WRITERS[term]}() or another "
                f"stage that writes it, or move that stage before {self.stage_name}."
            )
        if isinstance(self.read_terms, set):  # Inside a stage.
            self.read_terms.add(term)
        return getattr(self, term)

    def get_direction(self) -> Tree:
        r"""$T(w \odot m)$, with $w = 1$ and $m = g$ where no stage wrote them."""
        if isinstance(self.direction, DeferredTerm):
            return self.direction.resolve_term(self)
        if "direction" in self.writers:
            return self.direction
        if "v" in self.writers and "v" not in self.read_terms:
            raise ValueError(
                f"{self.writers['v']} writes v but nothing uses it: add gx.variance_correction() "
                f"after it and before {self.stage_name}, or remove it."
            )
        m = self.g if self.m is None else self.m
        return m if self.w is None else jax.tree.map(lambda w, m: w * m, self.w, m)

    def get_mask(self, mask: Any) -> Tree:
        """A flag for each weight, from None, a prefix tree of booleans or a function of params."""
        params = self.input_grads if self.input_params is None else self.input_params
        return trees.broadcast_mask(mask, params, self.g)

    def get_point(self, keyword: str = "grad_point") -> Tree:
        """Where $g$ was taken: the extra argument `keyword`, or else the caller's own params."""
        params = self.require("params")
        if self.extra_args.get(keyword) is not None:
            # A partition hides the other groups' params, but passes extra arguments unmasked.
            point = trees.index_by_path(self.extra_args[keyword])
            return jax.tree.map_with_path(
                lambda keys, p: trees.cast(point[trees.get_path(keys)], p.dtype), params
            )
        if self.heavy_ball is not None and self.heavy_ball.is_at_lookahead:
            return jax.tree.map(jnp.add, params, self.heavy_ball.compute_offset())
        return params

    def compute_loss(self, weights: Tree, *args: Any, **kwargs: Any) -> jax.Array:
        """The extra argument `value_fn` at `weights`, with the leaves that they lack held fixed."""
        if self.extra_args.get("value_fn") is None:
            raise ValueError(
                f"{self.stage_name} needs value_fn: call update(grads, state, params, "
                "value_fn=...), or use gx.fit, which passes it."
            )
        point, own = self.extra_args.get("grad_point"), trees.index_by_path(weights)
        params = jax.tree.map_with_path(
            lambda keys, x: own.get(trees.get_path(keys), x),
            self.input_params if point is None else point,
        )
        return self.extra_args["value_fn"](params, *args, **kwargs)

    def multiply_hessian(self, vector: Tree, axis_name: tree_math.AxisName = None) -> Tree:
        """$Hv$ for the Hessian of `value_fn`, averaged over the replicas that share $g$."""
        if self.layout is not None:
            raise ValueError(f"{self.stage_name} needs the Hessian: move it out of eigenbasis.")
        point, norm = self.get_point(), tree_math.compute_norm(self.g, axis_name)
        vector = jax.tree.map(lambda x, p: x.astype(p.dtype), vector, point)
        grad_fn = jax.grad(
            lambda x: tree_math.average_over_replicas(self.compute_loss(x), norm, axis_name)
        )
        product = jax.tree.map(jnp.conj, jax.jvp(grad_fn, (point,), (vector,))[1])
        return tree_math.average_over_replicas(product, norm, axis_name)

    def make_updates(self, steps: Tree) -> Tree:
        """Close the chain: optax updates with the structure, dtypes and sharding of the params."""
        grads, params = self.input_grads, self.input_params

        def make_update(step: Any, is_skipped: bool, g: Any, weight: Any) -> Any:
            if step is None and params is None:
                return None if g is None else jnp.zeros(jnp.shape(g), bool)
            if step is None:
                is_numeric = hasattr(weight, "dtype") or isinstance(weight, int)
                return jnp.zeros_like(weight) if is_numeric else None
            if params is None:
                return jnp.zeros_like(step) if is_skipped else step
            if is_skipped:
                return sharding.full_like(weight, 0, jnp.result_type(weight))
            dtype = trees.promote_dtypes(jnp.result_type(weight), jnp.result_type(g))
            return sharding.match_sharding(trees.cast(step, dtype), weight)

        if params is None:
            grads = jax.tree.map(
                lambda g, step: jax.tree.map(lambda _: None, step) if g is None else g,
                grads,
                steps,
                is_leaf=trees.is_none,
            )
        weights = grads if params is None else params
        return jax.tree.map(make_update, steps, self.skipped, grads, weights, is_leaf=trees.is_none)

    def __repr__(self) -> str:
        return f"<{OPEN_CHAIN_MESSAGE}>"

    def _raise_open_chain(self, *_: Any) -> NoReturn:
        raise ValueError(OPEN_CHAIN_MESSAGE)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __getitem__ = _raise_open_chain
    __array_ufunc__ = None


# Where JAX rejects the context before it tries to flatten it, its message shows only the type.
UpdateContext.__name__ = UpdateContext.__qualname__ = "OpenChain_add_lr_schedule_as_the_last_stage"
jax.tree_util.register_pytree_node(
    UpdateContext, UpdateContext._raise_open_chain, UpdateContext._raise_open_chain
)
