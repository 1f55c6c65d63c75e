"""The loss and gradient of one step's batch, accumulated over microbatches if it has them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import subjaxprs
from jax.sharding import Mesh

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.training import sharding
from gsgd_optax.training.data.chunk import Microbatches
from gsgd_optax.training.model import Metrics, Model, Variables


class ModelOutput(NamedTuple):
    """The result of a model on a batch. `loss`, `metrics` and `grads` are weighted means."""

    mutable: Tree
    weight: Any  # The sample count or `batch_weight`. It is NaN if that was negative.
    loss: Any
    metrics: Metrics
    grads: Tree
    eval_mutable: Tree = None  # See `TrainState`.


class Objective:
    """Evaluates a model's loss on a batch. Each batch shape is traced once.

    Attributes:
        avoids_loops: Whether the loss must stay outside compiled loops and branches. In those,
            XLA's CPU backend runs convolutions at least ten times slower.
        output_type: The shapes and dtypes of a `ModelOutput`.
    """

    def __init__(
        self, model: Model, variables_type: Variables, mesh: Mesh | None, batch_type: Tree
    ) -> None:
        self.model, self.variables_type, self.mesh = model, variables_type, mesh
        self._jitted = jax.jit(self._trace_batch, static_argnums=0, inline=True)
        key_type = jax.eval_shape(lambda: jax.random.key(0)) if model.has_state else None
        traced = self._jitted.trace(True, variables_type, model.frozen, batch_type, key_type)
        self.avoids_loops = jax.default_backend() == "cpu" and _has_convolution(traced.jaxpr.jaxpr)
        self.output_type: ModelOutput = traced.out_info

    def compute_output(
        self, variables: Variables, key: Any, batch: Tree, with_grads: bool = False
    ) -> ModelOutput:
        if isinstance(batch, Microbatches):
            return self._accumulate_microbatches(variables, key, batch, with_grads)
        if self.mesh is not None:
            get_sharding = functools.partial(sharding.get_batch_sharding, self.mesh)
            shardings = jax.tree.map(lambda x: get_sharding(x.shape), batch)
            batch = jax.lax.with_sharding_constraint(batch, shardings)
        output = self._jitted(with_grads, variables, self.model.frozen, batch, key)
        shapes = (trees.get_shapes(x.metrics) for x in (self.output_type, output))
        if differences := trees.describe_differences(*shapes):
            raise ValueError(
                f"The shapes of metrics changed with the batch ({differences}): return each "
                "metric as a mean over the batch."
            )
        return output

    def match_mutable_type(self, variables: Variables) -> Variables:
        """Cast the initial model state to the dtypes in which the loss returns it."""
        mutable, returned = variables.mutable, self.output_type.mutable
        differences = trees.describe_differences(*map(trees.get_shapes, (mutable, returned)))
        if differences or trees.flatten(mutable)[1] != trees.flatten(returned)[1]:
            raise ValueError(
                "loss_fn must keep the structure and shapes of model_state and of the model's "
                f"variables. Passed against returned: {differences or 'another container type'}."
            )
        return variables._replace(mutable=jax.tree.map(cast_like, mutable, returned))

    def _trace_batch(
        self, with_grads: bool, variables: Variables, frozen: Any, batch: Tree, key: Any
    ) -> ModelOutput:
        weight = self.model.compute_batch_weight(batch)

        def compute_loss(weights: Tree) -> Any:
            return self.model.compute_loss(variables._replace(weights=weights), frozen, batch, key)

        def select_if_weighted(new: Any, old: Any = 0) -> Any:
            is_unconditional = self.model.batch_weight is None or not trees.is_float(new)
            return new if is_unconditional else jnp.where(weight > 0, new, old).astype(new.dtype)

        if with_grads:
            output, grads = jax.value_and_grad(compute_loss, has_aux=True)(variables.weights)
            # JAX's gradient of a real loss is the conjugate of the direction of ascent.
            grads = optax.tree.conj(grads)
        else:  # An optimizer may differentiate this loss, and must get no NaN from weight 0.
            constants = jax.lax.stop_gradient(variables.weights)
            output = compute_loss(jax.tree.map(select_if_weighted, variables.weights, constants))
            grads = None
        loss, (mutable, metrics) = output
        if self.model.batch_weight is not None:
            mutable = jax.tree.map(select_if_weighted, mutable, variables.mutable)
        means = jax.tree.map(select_if_weighted, (trees.get_weights(loss), metrics, grads))
        return ModelOutput(mutable, weight, *means)

    def _accumulate_microbatches(
        self, variables: Variables, key: Any, batch: Microbatches, with_grads: bool
    ) -> ModelOutput:
        """Sum the microbatches' means in at least float32, each by its share of the weight."""
        compute_weights = jax.vmap(self.model.compute_batch_weight)
        total_weight = sum(jnp.sum(compute_weights(group)) for group in batch.groups)

        def add_microbatch(carry: Any, microbatch: Tree) -> tuple[Any, None]:
            mutable, totals, index = carry
            part_key = None if key is None else jax.random.fold_in(key, index)
            current = variables._replace(mutable=mutable)
            output = self.compute_output(current, part_key, microbatch, with_grads)
            share = jnp.where(output.weight > 0, output.weight / total_weight, 0)
            totals = jax.tree.map(
                lambda total, x: total + cast_like(share, total) * cast_like(x, total),
                totals,
                (output.loss, output.metrics, output.grads),
            )
            return (output.mutable, totals, index + 1), None

        output_type = self.output_type
        zeros = jax.tree.map(
            lambda x: jnp.zeros(x.shape, trees.get_working_dtype(x)),
            (output_type.loss, output_type.metrics, output_type.grads if with_grads else None),
        )
        carry = variables.mutable, zeros, jnp.zeros((), jnp.int32)
        for group in batch.groups:
            carry = jax.lax.scan(add_microbatch, carry, group, unroll=self.avoids_loops or 1)[0]
        mutable, (loss, metrics, grads), _ = carry
        grads = jax.tree.map(cast_like, grads, variables.weights) if with_grads else None
        return ModelOutput(mutable, total_weight, loss, metrics, grads)


def cast_like(x: Any, other: Any) -> Any:
    return x if trees.is_key(other) else trees.cast(x, other.dtype)


def _has_convolution(jaxpr: Any) -> bool:
    primitives = (equation.primitive for equation in jaxpr.eqns)
    return jax.lax.conv_general_dilated_p in primitives or any(
        map(_has_convolution, subjaxprs(jaxpr))
    )
