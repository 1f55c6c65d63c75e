"""The preparation that `fit` and `sweep` share."""

import dataclasses
import functools
from typing import Any

from jax.sharding import Mesh

from gsgd_optax.training import sharding
from gsgd_optax.training.data.chunk import BatchSource
from gsgd_optax.training.data.inputs import open_source
from gsgd_optax.training.model import FrozenArrays, Model, Variables
from gsgd_optax.training.objective import Objective
from gsgd_optax.training.run_state import describe_arrays, name_state_arrays
from gsgd_optax.training.train_step import TrainState


@dataclasses.dataclass
class Task:
    """A model with its data, on its devices. `variables_type` is that of the initial arrays."""

    model: Model
    variables_type: Variables
    frozen: FrozenArrays
    source: BatchSource
    mesh: Mesh | None

    @functools.cached_property
    def objective(self) -> Objective:
        batch_type = self.source.get_batch_type()
        return Objective(self.model, self.mesh, self.variables_type, self.frozen, batch_type)

    def describe_settings(self, state: TrainState) -> dict[str, Any]:
        """Return what must be equal for one call to continue the run of another."""
        return self.source.settings | describe_arrays(name_state_arrays(state))


def open_task(
    model: Model, variables: Variables, frozen: FrozenArrays, mesh: Mesh | None, *source: Any
) -> Task:
    """`source` has the arguments of `open_source` from `data` on."""
    variables_type = sharding.get_array_types(variables)
    trace_loss = functools.partial(Objective, model, mesh, variables_type, frozen)
    return Task(model, variables_type, frozen, open_source(trace_loss, mesh, *source), mesh)
