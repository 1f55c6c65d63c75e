"""The models that `eval_fn`, a result and `load_params` give."""

from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import gsgd_optax as gx
from gsgd_optax.training.checkpoints.reading import Checkpoint
from tests.stored.format_1 import cases as format_1
from tests.stored.format_2 import cases as format_2
from tests.training.support import DATA, PARAMS, X, assert_close, fit, make_batches


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.head = nnx.Linear(4, 3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.frozen_norm = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norm(self.linear(self.frozen_norm(x)))))[:, 0]


def compute_model_loss(model, batch):
    return jnp.mean((model(batch[0]) - batch[1]) ** 2)


def compute_eval_loss(model):
    model = nnx.clone(model)
    model.eval()
    return compute_model_loss(model, DATA)


def test_an_nnx_model_is_evaluated_returned_and_loaded_in_evaluation_mode(tmp_path):
    options = {"loss_fn": compute_model_loss, "trainable": nnx.Not(nnx.PathContains("head"))}
    result = fit(
        params=Network(),
        epochs=3,
        eval_fn=lambda model: compute_model_loss(model, DATA),
        best_metric="eval",
        checkpoint_dir=tmp_path,
        checkpoint_every=3,
        **options,
    )
    for model in (result.params, gx.load_params(tmp_path, Network())):
        losses = compute_model_loss(model, DATA), result.history["eval"][-1]
        assert_close(losses, (compute_eval_loss(result.train_params),) * 2)
    assert_close(compute_model_loss(result.best_params, DATA), result.history["eval"].min())
    loaded = gx.load_params(tmp_path)
    assert loaded.keys() == {"linear", "norm", "frozen_norm", "dropout"}
    assert_close(loaded["norm"]["mean"], result.params.norm.mean[...])

    first, second = (
        fit(params=x, epochs=1, **options) for x in (result.params, result.train_params)
    )
    assert first.history["loss"] == second.history["loss"]
    assert not first.train_params.dropout.deterministic
    assert not first.params.frozen_norm.mean[...].any()


def test_an_equinox_model_switches_to_inference_and_back():
    def compute_dropout_loss(model, state, batch, key):
        return jnp.mean((model["dropout"](batch[0], key=key) @ model["w"] - batch[1]) ** 2), state

    options = {"loss_fn": compute_dropout_loss, "model_state": {}, "epochs": 1}
    params = {"w": jnp.ones(4), "dropout": eqx.nn.Dropout(0.5)}
    result = fit(params=params, eval_fn=lambda model, _: model["dropout"](X).sum(), **options)
    assert_close((result.history["eval"][0], result.params["dropout"](X)), (X.sum(), X))
    first, second = (fit(params=x, **options) for x in (result.params, result.train_params))
    assert first.history["loss"] == second.history["loss"]
    assert not first.train_params["dropout"].inference


def test_batch_statistics_are_those_of_the_averaged_weights(tmp_path, any_model_size):
    def compute_drifting_loss(w, stats, batch, key):
        return -w, {"mean": 0.5 * stats["mean"] + 0.5 * w}

    optimizer = gx.average_params(optax.sgd(1.0), lambda k: k / (k + 1))
    options = {"model_state": {"mean": 0.0}, "checkpoint_dir": tmp_path}
    for steps in (20, 40):
        result = gx.fit(
            compute_drifting_loss, np.zeros(()), np.zeros(1), optimizer, steps=steps, **options
        )
    # The average of 1, ..., k is (k + 1) / 2, and the running mean is two steps behind it.
    assert_close((result.train_params, result.params, result.model_state["mean"]), (40, 20.5, 19.5))
    assert gx.load_params(tmp_path) == result.params


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """A run whose best evaluation is its first, with checkpoints at steps 4 and 5."""
    directory = tmp_path_factory.mktemp("run")
    return directory, fit_with_evaluation(directory, "min")


def fit_with_evaluation(directory, best_mode):
    return fit(
        make_batches(10),
        optimizer=gx.nesterov(0.02),
        steps=5,
        eval_fn=lambda params: abs(params["w"]).sum(),
        eval_every=2,
        best_metric="eval",
        best_mode=best_mode,
        checkpoint_dir=directory,
        checkpoint_every_steps=4,
    )


def test_load_params_reads_only_the_params_of_the_result(saved_run, monkeypatch):
    (directory, result), names, read_arrays = saved_run, [], Checkpoint.read_arrays
    monkeypatch.setattr(
        Checkpoint, "read_arrays", lambda c, x: names.extend(x) or read_arrays(c, x)
    )
    chex.assert_trees_all_equal(gx.load_params(directory), result.params)
    chex.assert_trees_all_equal(gx.load_params(directory, best=True), result.best_params)
    assert (result.best_step, len(names)) == (2, 4)


def test_load_params_knows_a_best_evaluation_at_the_end(tmp_path):
    result = fit_with_evaluation(tmp_path, "max")
    assert result.best_step == 5
    chex.assert_trees_all_equal(gx.load_params(tmp_path, best=True), result.best_params)


def test_like_gives_the_sharding_and_the_other_leaves(saved_run):
    sharding = jax.NamedSharding(
        jax.make_mesh((4,), ("data",), devices=jax.devices("cpu")), jax.P("data")
    )
    like = PARAMS | {"w": jax.ShapeDtypeStruct((4,), jnp.float32, sharding=sharding), "name": "a"}
    loaded = gx.load_params(saved_run[0], like)
    assert (loaded["w"].sharding, loaded.pop("name")) == (sharding, "a")
    assert_close(loaded, saved_run[1].params, 0)
    with pytest.raises(ValueError, match=r"has w of shape \(4,\), and like has shape \(3,"):
        gx.load_params(saved_run[0], PARAMS | {"w": np.zeros(3)})


def test_like_gives_the_dtype_and_may_have_an_abstract_mesh(saved_run):
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    sharding = jax.NamedSharding(mesh.abstract_mesh, jax.P("data"))
    like = PARAMS | {"w": jax.ShapeDtypeStruct((4,), jnp.bfloat16, sharding=sharding)}
    with pytest.raises(ValueError, match=r"inside jax\.set_mesh"):
        gx.load_params(saved_run[0], like)
    with jax.set_mesh(mesh):
        loaded = gx.load_params(saved_run[0], like)["w"]
    assert (loaded.sharding, loaded.dtype) == (jax.NamedSharding(mesh, jax.P("data")), jnp.bfloat16)
    np.testing.assert_array_equal(loaded, saved_run[1].params["w"].astype(jnp.bfloat16))


def test_load_params_skips_damaged_weights(tmp_path, caplog):
    """Only a large array is stored outside the index, which has a checksum of its own."""
    arguments = lambda w, _: -w.sum(), np.zeros(4096), np.zeros(1), optax.sgd(1.0)
    gx.fit(*arguments, epochs=2, checkpoint_dir=tmp_path)
    weights, damaged = (np.full(64, x, np.float32).tobytes() for x in (2, 7))
    for path in filter(Path.is_file, tmp_path.glob("*/2/**/*")):
        path.write_bytes(path.read_bytes().replace(weights, damaged, 1))
    assert (gx.load_params(tmp_path) == 1).all()
    assert "params does not match its checksum" in caplog.text


def test_load_params_works_beside_a_running_job(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no checkpoint"):
        gx.load_params(tmp_path)
    loaded = []
    callbacks = [lambda step, _: step == 3 and loaded.append(gx.load_params(tmp_path))]
    fit(epochs=3, checkpoint_dir=tmp_path, callbacks=callbacks)
    assert any(loaded[0]["b"] == fit(epochs=epochs).params["b"] for epochs in (1, 2))
    with pytest.raises(ValueError, match="no best_params: train with best_metric"):
        gx.load_params(tmp_path, best=True)


@pytest.mark.parametrize("cases", [format_1, format_2])
def test_load_params_reads_earlier_formats(cases):
    case, stored = ("adamw", "bfloat16", "int8"), Path(cases.__file__).parent
    name = format_1.get_case_name(case)
    expected = serialization.msgpack_restore((stored / "fit_results.msgpack").read_bytes())[name]
    with pytest.raises(ValueError, match="pass the run's optimizer"):
        gx.load_params(stored / f"fit_{name}")
    options = {"like": cases.make_params(case), "optimizer": cases.make_optimizer(case)}
    loaded = gx.load_params(stored / f"fit_{name}", **options)
    assert_close(*jax.tree.map(np.float32, (loaded, expected["params"])), 2**-7)
