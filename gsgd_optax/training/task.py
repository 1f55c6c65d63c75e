"""The preparation that `fit` and `sweep` share."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from gsgd_optax.core import trees
from gsgd_optax.core.trees import Tree
from gsgd_optax.precision.master_weights import master_weights
from gsgd_optax.training import multi_steps, optimizer_state, sharding
from gsgd_optax.training.compilation import CompiledFunction
from gsgd_optax.training.data.chunk import BatchSource
from gsgd_optax.training.data.inputs import open_source
from gsgd_optax.training.gradients import Objective, match_mutable_type
from gsgd_optax.training.model import FrozenArrays, Model, Variables
from gsgd_optax.training.run_state import describe_arrays, name_state_arrays
from gsgd_optax.training.train_step import TrainState


@dataclasses.dataclass
class Task:
    """A model with its data, on its devices."""

    model: Model
    frozen: FrozenArrays
    source: BatchSource
    mesh: Mesh | None

    def make_objective(self, variables: Variables) -> tuple[Objective, Variables]:
        """Trace the loss, and return the variables in the dtypes that a step keeps."""
        batch_type = self.source.get_batch_type()
        objective = Objective(self.model, variables, self.frozen, batch_type, self.mesh)
        mutable = match_mutable_type(variables.mutable, objective.mutable_type)
        return objective, variables._replace(mutable=mutable)

    def describe_settings(self, state: TrainState) -> dict[str, Any]:
        """Return what must be equal for one call to continue the run of another."""
        return self.source.settings | describe_arrays(name_state_arrays(state))


def trace_loss(model: Model, variables: Variables, frozen: FrozenArrays, batch_type: Tree) -> Any:
    """Return the jaxpr of the loss, whose inputs are `variables`, `frozen` and the batch."""

    def compute_loss(variables: Variables, frozen: FrozenArrays, batch: Tree) -> jax.Array:
        return model.compute_loss(variables, frozen, batch, jax.random.key(0))[0]

    return jax.make_jaxpr(compute_loss)(variables, frozen, batch_type)


def open_task(
    model: Model,
    variables: Variables,
    frozen: FrozenArrays,
    data: Any,
    mesh: Mesh | None,
    source: BatchSource | None,
    accumulation_steps: int,
    **order: Any,
) -> Task:
    """Open `data`, unless `source` already reads it. `order` has arguments of `open_source`."""
    trace = functools.partial(trace_loss, model, variables, frozen)
    source = source or open_source(
        data, trace, accumulation_steps=accumulation_steps, mesh=mesh, **order
    )
    return Task(model, frozen, source, mesh)


def init_train_state(optimizer: Any, variables: Variables, mesh: Mesh | None) -> TrainState:
    init_optimizer = functools.partial(init_optimizer_state, optimizer)
    if mesh is None:
        init = CompiledFunction("init_optimizer", init_optimizer, None)
        return TrainState(variables, *init(variables.weights))
    # Only outside jit does every optimizer's state take the sharding of the weights.
    return TrainState(variables, *sharding.put_on_mesh(mesh, init_optimizer(variables.weights)))


def init_optimizer_state(optimizer: Any, weights: Tree) -> tuple[Any, jax.Array | None]:
    """Return the `opt_state` and `multi_steps_loss` of a `TrainState`."""
    opt_state = master_weights(optimizer).init(weights)
    opt_state = optimizer_state.remove_frozen_remainders(optimizer, weights, opt_state)
    opt_state = jax.tree.map(lambda x: trees.cast(x, jnp.asarray(x).dtype), opt_state)
    state = TrainState(Variables(weights, None), opt_state, None)
    jax.eval_shape(TrainState.get_eval_variables, state)  # Raises now if there is no iterate.
    return opt_state, multi_steps.init_mean_loss(weights, opt_state)
