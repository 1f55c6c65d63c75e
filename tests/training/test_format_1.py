"""`fit` resumes the checkpoints that the released code wrote in format 1."""

import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import gsgd_optax as gx
from tests.stored.format_1 import cases
from tests.training.support import DATA, PARAMS, assert_close, compute_loss

STORED = Path(cases.__file__).parent
STORED_EPOCHS, CONTINUED_EPOCHS = 3, 4
RESULTS = serialization.msgpack_restore((STORED / "fit_results.msgpack").read_bytes())


def copy_checkpoint(name, tmp_path):
    return shutil.copytree(STORED / f"fit_{name}", tmp_path / "run")


@pytest.mark.parametrize("case", cases.FIT_CASES, ids=cases.get_case_name)
def test_the_stored_run_continues(case, tmp_path):
    name = cases.get_case_name(case)
    directory, expected = copy_checkpoint(name, tmp_path), RESULTS[name]
    opened = cases.run_fit(case, STORED_EPOCHS, checkpoint_dir=directory)
    # The params of auto_full_batch's result are its best point, and the stored ones a trial point.
    weights = opened.train_params
    chex.assert_trees_all_equal(
        (weights, opened.history), (expected["params"], expected["history"])
    )
    assert gx.diagnostics(opened.opt_state)["step"] == opened.steps // (
        5 if "wrapped" in name else 1
    )

    continued = cases.run_fit(case, CONTINUED_EPOCHS, checkpoint_dir=directory)
    assert (directory / "epoch_3").is_dir()
    if case[0].startswith("auto"):  # Their update rules have changed.
        losses = [cases.compute_loss(run.params, cases.make_data()) for run in (opened, continued)]
        assert losses[1] < losses[0]
    else:
        widened = jax.tree.map(np.float32, (continued.params, expected["continued_params"]))
        assert_close(*widened, 1e-5 if case[2] is None else 1e-2)


def train_with_model_state(**options):
    def compute_noisy_loss(params, state, batch, key):
        loss = compute_loss(params, (batch[0] + 0.01 * jax.random.normal(key, (4,)), batch[1]))
        return loss, {"key": key, "seen": state["seen"] + len(batch[1])}

    rng = np.random.default_rng(0)
    x = rng.normal(size=DATA[0].shape)
    return gx.fit(
        compute_noisy_loss,
        PARAMS | {"b": jnp.bfloat16(0), "version": np.int32(7), "unused": np.zeros(0)},
        (x, x @ [1, -2, 3, 0.5] + 1),
        gx.at_lookahead(gx.gsgd(0.05, momentum=gx.momentum.fista(), debias=True)),
        **{"model_state": {"key": jax.random.key(0), "seen": 0}, "epochs": 4, "batch_size": 12}
        | options,
    )


def test_model_state_and_the_lookahead_point_are_restored(tmp_path):
    resumed = train_with_model_state(checkpoint_dir=copy_checkpoint("lookahead", tmp_path))
    expected = train_with_model_state()
    assert resumed.history["loss"][:2].tolist() == [6.688229885101318, 4.3202031707763675]
    assert_close(resumed.params["w"], expected.params["w"], 1e-3)
    assert resumed.model_state == expected.model_state


def test_another_run_raises(tmp_path):
    with pytest.raises(ValueError, match=r"Checkpoint mismatch.*seed=0 stored, seed=1 passed"):
        train_with_model_state(checkpoint_dir=copy_checkpoint("lookahead", tmp_path), seed=1)


@pytest.mark.parametrize("name", ["_CHECKPOINT_METADATA", "manifest.ocdbt"])
def test_a_truncated_checkpoint_is_reported_as_corrupt(name, tmp_path):
    directory = copy_checkpoint("lookahead", tmp_path)
    (directory / "epoch_2" / name).write_bytes(b"")
    with pytest.raises(ValueError, match=r"Every checkpoint in .* is corrupt"):
        train_with_model_state(checkpoint_dir=directory)
