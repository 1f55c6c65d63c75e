"""A training run for the tests that need processes: `python -m tests.training.worker`."""

import json
import os
import signal
import sys
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from jax.experimental import multihost_utils

import gsgd_optax as gx
from gsgd_optax.training.checkpoints.storage import StepStore
from tests.state_import.test_format_2 import ENTRIES
from tests.training.support import fit, make_batches

BATCHES = make_batches()[:6]


def kill_before(event, path_part):
    """Send SIGKILL to this process just before a file operation on a matching path."""

    def check_event(name, arguments):
        if name == event and path_part in str(arguments[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(check_event)


def check_sharded_migration(mesh):
    """Format 2's bases open on weights of which each process holds only a part."""
    entry, optimizer = ENTRIES["soap_long_sides-float32-None"], gx.soap(0.1)
    specs = {1: jax.P("data"), 2: jax.P(None, "data")}
    params = jax.tree.map(
        lambda x: jax.device_put(x, jax.NamedSharding(mesh, specs[x.ndim])), entry["params"]
    )
    actual, expected = (
        optax.tree.get(gx.import_state(optimizer, x, entry["state"]), "bases")[-1].fan_in.u
        for x in (params, entry["params"])
    )
    assert not actual.is_fully_addressable
    np.testing.assert_array_equal(multihost_utils.process_allgather(actual, tiled=True), expected)


def train_in_two_processes(process_index, port, checkpoint_dir):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, process_index, coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("data",))
    local_batches = [tuple(np.split(x, 2)[process_index] for x in batch) for batch in BATCHES]
    with pytest.raises(OSError, match="not shared by all processes"):
        fit(local_batches, steps=4, mesh=mesh, checkpoint_dir=f"{checkpoint_dir}/{process_index}")
    fit(local_batches, steps=4, mesh=mesh, checkpoint_dir=checkpoint_dir)
    verified, compute_checksum = [], StepStore._compute_checksum
    with mock.patch.object(
        StepStore, "_compute_checksum", lambda *a: verified.append(a[1]) or compute_checksum(*a)
    ):
        fit(local_batches, steps=4, mesh=mesh, checkpoint_dir=checkpoint_dir)
    print("verified:" + json.dumps(verified))
    results = [fit(local_batches, steps=9, mesh=mesh, checkpoint_dir=checkpoint_dir)]
    with mock.patch("gsgd_optax.training.fit.IN_PLACE_BYTES", 0):
        results.append(fit(epochs=2, batch_size=4, accumulation_steps=2, mesh=mesh))
    check_sharded_migration(mesh)
    print("weights:" + json.dumps([np.asarray(r.params["w"]).tolist() for r in results]))


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    if "process_index" in options:
        train_in_two_processes(**options)
    else:
        kill_before(*options.pop("kill"))
        fit(BATCHES, **options)
