"""Which leaves of `params` are trained, and what happens to the others."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gsgd_optax as gx
from tests.training.support import (
    OPTIMIZER,
    PARAMS,
    X,
    Y,
    assert_close,
    assert_same_run,
    compute_loss,
    fit,
    record_compilations,
)


@jax.custom_vjp
def forbid_gradient(x):
    return x


forbid_gradient.defvjp(lambda x: pytest.fail("A frozen leaf was differentiated."), lambda *_: ())


def count_values(tree):
    return sum(x.size for x in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    "trainable", [{"head": True, "base": False}, lambda params: {k: k == "head" for k in params}]
)
def test_frozen_leaves_get_no_gradient_state_or_copy(trainable, any_model_size):
    def compute_head_loss(params, batch):
        return compute_loss(params["head"], (batch[0] @ forbid_gradient(params["base"]), batch[1]))

    params = {"head": PARAMS, "base": jnp.eye(4)}
    result = fit(loss_fn=compute_head_loss, params=params, trainable=trainable, epochs=3)
    assert result.params["base"] is params["base"]
    assert count_values(result.opt_state) == 5
    assert_close(result.params["head"], fit(epochs=3).params)


def test_frozen_values_are_not_compiled_into_the_step(caplog):
    def compute_distance(params, _):
        return jax.jit(lambda w: jnp.sum((w - params["target"]) ** 2) / 2)(params["w"])

    options = {"optimizer": optax.sgd(1.0), "trainable": {"w": True, "target": False}, "epochs": 1}
    for value in (1.0, 2.0):
        params = {"w": np.zeros(3), "target": np.full(3, value)}
        with record_compilations(caplog) as names:
            result = fit(loss_fn=compute_distance, params=params, **options)
        assert_close(result.params["w"], params["target"])
    assert not names


def test_an_nnx_filter_trains_only_the_adapter():
    model = nnx.LoRALinear(4, 1, lora_rank=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.LoRAParam)

    def compute_model_loss(model, batch):
        return jnp.mean((model(batch[0])[:, 0] - batch[1]) ** 2)

    options = {"loss_fn": compute_model_loss, "params": model, "trainable": nnx.LoRAParam}
    result = fit(epochs=2, opt_state=optimizer.opt_state, **options)
    assert result.params.kernel.get_raw_value() is model.kernel.get_raw_value()
    assert count_values(result.opt_state) == 10

    @nnx.jit
    def take_step(model, optimizer):
        compute_grads = nnx.grad(compute_model_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
        optimizer.update(model, compute_grads(model, (X, Y)))

    for _ in range(2):
        take_step(model, optimizer)
    assert_close(*(jax.tree.leaves(nnx.state(m)) for m in (result.params, model)))


def test_a_bfloat16_base_frozen_by_partition_has_no_state():
    params = {"base": jnp.ones(1000, jnp.bfloat16), "head": jnp.ones((), jnp.bfloat16)}
    groups = {"base": optax.set_to_zero(), "head": optax.sgd(1e-3)}
    optimizer = optax.partition(groups, {name: name for name in groups})
    result = fit(
        loss_fn=lambda p, _: p["head"] * p["base"][0],
        params=params,
        optimizer=optimizer,
        epochs=250,
    )
    assert count_values(result.opt_state) < 10
    assert result.params["head"] == 0.75
    chex.assert_trees_all_equal(result.params["base"], params["base"])


def test_complex_leaves_are_trained_and_other_leaves_are_unchanged():
    others = {"time": np.array(1_700_000_000_000), "name": "layer", "abs": jnp.abs, "size": 3}
    params = {"z": np.zeros((), np.complex64), "key": jax.random.key(0), **others}
    result = fit(
        loss_fn=lambda p, _: p["abs"](p["z"] - (1 + 1j)) ** 2 + (p["time"] < 0),
        params=params,
        epochs=200,
    )
    assert_close(result.params["z"], 1 + 1j)
    assert result.history["loss"][-1] < 1e-6
    assert all(result.params[name] is params[name] for name in [*others, "key"])


def test_a_python_float_needs_an_explicit_choice():
    params = {"w": PARAMS["w"], "b": 0.0}
    with pytest.raises(ValueError, match=r"params\['b'\] is the Python number 0.0.*jnp.array"):
        fit(params=params, epochs=3)
    assert_same_run(fit(params=params, trainable=True, epochs=3), fit(epochs=3))
    assert fit(params=params, trainable={"w": True, "b": False}, epochs=3).params["b"] == 0


def test_python_floats_of_an_equinox_model_pass_through():
    params = {"linear": PARAMS, "dropout": eqx.nn.Dropout(0.25)}
    result = fit(loss_fn=lambda p, batch: compute_loss(p["linear"], batch), params=params, epochs=3)
    assert result.params["dropout"].p == 0.25
    assert_close(result.params["linear"], fit(epochs=3).params)


def test_torch_tensors_are_trained():
    torch = pytest.importorskip("torch")
    params = {"w": torch.nn.Parameter(torch.zeros(4)), "b": PARAMS["b"]}
    assert_same_run(fit(params=params, epochs=3), fit(epochs=3))


@pytest.mark.parametrize("donate", [False, True])
def test_only_donate_invalidates_the_params(donate, in_place):
    tied = jnp.ones(1000)
    arguments = lambda w, _: jnp.sum(w[0] + 2 * w[1]), (tied, tied), np.zeros(1), optax.sgd(0.25)
    result = gx.fit(*arguments, epochs=2, donate=donate)
    assert tied.is_deleted() == donate
    assert (result.params[0][0], result.params[1][0]) == (0.5, 0)


def test_a_large_state_exists_once(in_place):
    live_counts = []

    def count_live_arrays(*_):
        live_counts.append(sum(x.shape == (1234,) for x in jax.live_arrays()))

    gx.fit(
        lambda w, batch: jnp.sum((w - batch.mean()) ** 2),
        jnp.zeros(1234),
        np.ones(8),
        optax.adam(0.1),
        epochs=3,
        batch_size=2,
        callbacks=[count_live_arrays],
    )
    assert live_counts == [3, 3, 3]  # The weights and Adam's two moments.
