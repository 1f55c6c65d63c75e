"""Flax linen, Flax NNX and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

import gsgd_optax as gx
from tests.catalog import AUTOMATIC, OPTIMIZERS
from tests.helpers import assert_close, assert_identical, make_regression

X, Y = DATA = jax.tree.map(np.float32, make_regression(64)[2])


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16, name="frozen")(x)
        x = nn.relu(nn.BatchNorm(use_running_average=False, name="norm")(x))
        return nn.Dense(1, name="head")(nn.Dropout(0.1, deterministic=False)(x))[:, 0]


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.frozen, self.norm = nnx.Linear(4, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.frozen(x)))))[:, 0]


def linen_loss(params, stats, batch, key):
    output, stats = Linen().apply(
        {"params": params, **stats}, batch[0], rngs={"dropout": key}, mutable="batch_stats"
    )
    return jnp.mean((output - batch[1]) ** 2), stats


def nnx_loss(model, batch):
    return jnp.mean((model(batch[0]) - batch[1]) ** 2)


def init_linen():
    variables = Linen().init(jax.random.key(0), X)
    return variables.pop("params"), variables


def make_recipe(library):
    """Warm-up and cosine, clipping, a decay mask, a frozen layer, two rates and accumulation."""

    def get_labels(params):
        return jax.tree.map_with_path(lambda path, _: path[0].key, params)

    def select_matrices(params):
        return jax.tree.map(lambda x: x.ndim > 1, params)

    rate = optax.warmup_cosine_decay_schedule(0, 0.1, 3, 15)
    groups = {
        "frozen": optax.set_to_zero(),
        "norm": gx.nesterov(0.02, 0.8) if library is gx else optax.sgd(0.02, 0.8, nesterov=True),
        "head": library.adamw(rate, weight_decay=0.1, mask=select_matrices),
    }
    return optax.MultiSteps(
        optax.chain(optax.clip_by_global_norm(1.0), optax.partition(groups, get_labels)), 2
    )


def test_the_full_recipe_with_train_state_equals_optax():
    @jax.jit
    def step(state, stats, key):
        grads, stats = jax.grad(linen_loss, has_aux=True)(state.params, stats, DATA, key)
        return state.apply_gradients(grads=grads), stats

    def train(library):
        params, stats = init_linen()
        state = TrainState.create(apply_fn=None, params=params, tx=make_recipe(library))
        for key in jax.random.split(jax.random.key(1), 20):
            state, stats = step(state, stats, key)
        return state

    actual, expected = train(gx), train(optax)
    assert_close(actual.params, expected.params, 1e-4)
    assert_identical(actual.params["frozen"], init_linen()[0]["frozen"])
    assert gx.diagnostics(actual.opt_state, "head")["step"] == 10
    iterate = gx.eval_params(actual.params, actual.opt_state)["norm"]["scale"]
    trace = optax.tree.get(expected.opt_state, "trace")["norm"]["scale"]
    assert_close(iterate, expected.params["norm"]["scale"] + 0.02 * 0.8 * trace, 1e-4)


def test_the_full_recipe_with_nnx_optimizer_equals_optax():
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(nnx_loss)(model, DATA))

    def train(library):
        model = Nnx()
        optimizer = nnx.Optimizer(model, make_recipe(library), wrt=nnx.Param)
        for _ in range(20):
            step(model, optimizer)
        return nnx.state(model, nnx.Param), optimizer.opt_state

    (actual, state), (expected, expected_state) = train(gx), train(optax)
    assert_close(nnx.to_pure_dict(actual), nnx.to_pure_dict(expected), 1e-4)
    assert gx.diagnostics(state, "norm") == {
        "step": 10,
        "learning_rate": np.float32(0.02),
        "momentum": np.float32(0.8),
    }
    trace = optax.tree.get(nnx.as_pure(expected_state), "trace")["norm"]["scale"]
    iterate = gx.eval_params(actual, state)["norm"]["scale"][...]
    assert_close(iterate, expected["norm"]["scale"][...] + 0.02 * 0.8 * trace, 1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "five_stages",
        "fista",
        "gsgd_int8",
        "dog",
        "adafactor",
        "muon",
        "soap",
        "normuon",
        "average_params",
        *AUTOMATIC,
    ],
)
def test_runs_in_nnx_without_extra_arguments(name):
    model = nnx.Linear(
        4, 1, param_dtype=jnp.bfloat16, kernel_init=nnx.initializers.constant(0.1), rngs=nnx.Rngs(0)
    )
    optimizer = nnx.Optimizer(model, OPTIMIZERS[name](0.01), wrt=nnx.Param)
    before = nnx_loss(model, DATA)
    step = nnx.jit(
        lambda model, optimizer: optimizer.update(model, nnx.grad(nnx_loss)(model, DATA))
    )
    for _ in range(20):
        step(model, optimizer)
    nnx.update(model, gx.eval_params(nnx.state(model, nnx.Param), optimizer.opt_state))
    assert nnx_loss(model, DATA) < before


def test_nesterov_lookahead_works_on_nnx_state():
    model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        model, optax.chain(gx.heavy_ball(0.9), gx.lr_schedule(0.1)), wrt=nnx.Param
    )
    graph = nnx.graphdef(model)
    grad_fn = gx.nesterov_lookahead(
        jax.grad(lambda p: nnx.merge(graph, p)(jnp.ones(1))[0] ** 2 / 2)
    )
    for _ in range(2):
        optimizer.update(model, grad_fn(nnx.state(model), optimizer.opt_state))
    assert_close(model.kernel[...], 0.729, 1e-6)


def test_fit_trains_linen_with_batch_norm_and_dropout():
    params, stats = init_linen()
    result = gx.fit(
        linen_loss, params, DATA, gx.adam(0.03), epochs=30, batch_size=24, model_state=stats
    )
    assert result.history["loss"][-1] < result.history["loss"][0] / 5
    assert not np.allclose(result.model_state["batch_stats"]["norm"]["var"], 1, atol=0.01)


def test_fit_trains_an_nnx_model_and_leaves_the_original(tmp_path):
    model, optimizer = Nnx(), gx.nesterov(0.005)
    gx.fit(nnx_loss, model, DATA, optimizer, epochs=1, batch_size=24, checkpoint_dir=tmp_path)
    result = gx.fit(
        nnx_loss,
        model,
        DATA,
        optimizer,
        epochs=30,
        batch_size=24,
        checkpoint_dir=tmp_path,
        checkpoint_every=30,
    )
    assert result.history["loss"][-1] < result.history["loss"][0] / 5
    assert (result.params.dropout.rngs.count[...], model.dropout.rngs.count[...]) == (90, 0)
    assert result.params.norm.mean[...].any()
    assert not model.norm.mean[...].any()


def test_fit_trains_an_equinox_model_with_state():
    def make(key):
        return eqx.nn.Sequential(
            [eqx.nn.BatchNorm(4, "batch", mode="batch"), eqx.nn.MLP(4, "scalar", 16, 1, key=key)]
        )

    def loss(model, state, batch, key):
        output, state = jax.vmap(model, (0, None), (0, None), "batch")(batch[0], state)
        return jnp.mean((output - batch[1]) ** 2), state

    model, state = eqx.nn.make_with_state(make)(jax.random.key(0))
    optimizer = gx.adamw(0.03, mask=lambda model: jax.tree.map(lambda x: x.ndim > 1, model))
    result = gx.fit(loss, model, DATA, optimizer, epochs=30, batch_size=24, model_state=state)
    assert result.history["loss"][-1] < result.history["loss"][0] / 5
    assert result.params.layers[1].activation is model.layers[1].activation
    assert not eqx.tree_equal(result.model_state, state)
