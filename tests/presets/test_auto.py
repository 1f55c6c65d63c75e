"""`auto` on the inputs that an optimizer with no tuning must handle, and against a NumPy loop."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from sklearn.datasets import load_digits, load_sample_image, make_friedman3

import gsgd_optax as gx


def compute_reference(params, all_grads, total_steps, scale, weight_decay):
    """The recipe of docs/auto.md without orthogonalization, for a kernel with a full basis."""
    W, origin, sizes, next_refresh = dict(params), params, [], 0
    m, v, s = ({name: 0 * x for name, x in W.items()} for _ in range(3))
    # The embedding and the matrix start below their default scales.
    name_of_matrix = "head" if "head" in W else "kernel"
    is_head, rms = name_of_matrix == "head", np.sqrt(np.mean(W[name_of_matrix] ** 2))
    c, scales, default = {"embedding": (3.5 if is_head else 1) * 0.5}, [0], 35**-0.25
    basis, covariance, r, distance, estimates = np.eye(5), 0, 0, 0, [0.5 / total_steps]
    for k, g in enumerate(all_grads):
        t, kernel_grad = k + 1, g[name_of_matrix]
        if k == next_refresh:
            next_refresh += 1 if k < 10 else max(k // 10, 10)
            covariance = 0.8 * covariance + kernel_grad @ kernel_grad.T / (kernel_grad**2).max()
            target = covariance @ basis
            basis = np.linalg.qr(target / np.abs(target).max() + 1e-5 * basis)[0]
        eta = min(t / (0.02 * total_steps + 1), (total_steps - k) / (0.98 * total_steps))
        eta = scale * max(eta, 0.2 * (1 - total_steps / t))
        bound, b1 = 0.05 * (max(k, total_steps) / 1000) ** -0.4, 1 - 1 / np.cbrt(k + 8)
        proposal = scales[-1] * (1.2 if np.sum(kernel_grad * W[name_of_matrix]) < 0 else 0.75)
        current_rms = np.sqrt(np.mean(W[name_of_matrix] ** 2))
        scales.append(max(rms, min(max(proposal, current_rms), default)))
        c[name_of_matrix] = (2 if is_head else 1) * scales[-1]
        c["bias"] = np.clip(2 * np.abs(W["bias"]), 0.3 * np.sqrt(scales[-1] / default), 10)
        b2, gamma = k / (k + 10), 0.9995 * k / (k + 3)
        weight = eta * estimates[-1] ** 2 / np.sqrt(sum(np.sum(x**2) for x in g.values()))
        flat_g, flat_s = (np.concatenate([x[n].ravel() for n in W]) for x in (g, s))
        is_persistent = flat_g @ flat_s > 0.2 * np.linalg.norm(flat_g) * np.linalg.norm(flat_s)
        r = gamma * r + weight * sum(np.sum(g[name] * (origin[name] - W[name])) for name in W)
        s = {name: gamma * s[name] + weight * g[name] for name in W}
        distance = max(distance, r / sum(np.sum(c[name] * np.abs(s[name])) for name in W))
        trend = min((1.3 if is_persistent and distance > 0.1 else 0.8) * estimates[-1], 8 * bound)
        limit = max(bound, trend, bound * (3 * distance - 8))
        estimates.append(min(max(estimates[0], 4 * distance), limit))
        alpha = estimates[-1] * eta
        for name in W:
            Q = basis if name == name_of_matrix else np.eye(len(W[name]))
            m[name] = b1 * m[name] + (1 - b1) * g[name]
            v[name] = b2 * v[name] + (1 - b2) * (Q.T @ g[name]) ** 2
            n = 0.9 * m[name] + 0.1 * g[name]
            D, decay = Q.T @ n / np.sqrt(v[name]), 0
            if name == name_of_matrix:
                sizes.append(min(1, np.sqrt(np.mean(D**2)) / 0.2))
                row_means = v[name].mean(1, keepdims=True) / v[name].mean()
                D *= (row_means + 0.01) ** -(0.1 if is_head else 0.4)
                D *= sizes[-1] / np.sqrt(np.mean(D**2))
            if name != "bias" and not (name == "embedding" and is_head):
                decay = 2 * min(alpha, (bound * eta) ** 2 / alpha) ** 2
            W[name] = W[name] - alpha * c[name] * (Q @ D + weight_decay * W[name]) - decay * W[name]
    return W, estimates, sizes, scales


def apply_gradient_stack(optimizer, params, grads):
    def apply_gradient(carry, g):
        updates, state = optimizer.update(g, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(apply_gradient, (params, optimizer.init(params)), grads)[0]


def train_model(optimizer, compute_loss, params, data, step_count, batch_size=32):
    """Return the params and the state. `step_count` may be traced."""

    def take_step(k, carry):
        indices = (k * batch_size + jnp.arange(batch_size)) % len(data[0])
        grads = jax.grad(compute_loss)(carry[0], *(x[indices] for x in data))
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, step_count, take_step, (params, optimizer.init(params)))


@pytest.mark.parametrize("matrix", ["kernel", "head"])
def test_follows_the_recipe_before_and_after_total_steps(matrix, x64):
    rng, shapes = np.random.default_rng(0), {matrix: (5, 7), "embedding": (2, 100), "bias": (7,)}
    params = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    params |= {matrix: 0.3 * params[matrix], "embedding": 0.1 * params["embedding"]}
    grads = {name: rng.normal(2, 1, (250, *shape)) for name, shape in shapes.items()}
    grads[matrix][210:] *= 1e-2
    steps = [{name: g[k] for name, g in grads.items()} for k in range(250)]
    expected, estimates, sizes, scales = compute_reference(params, steps, 220, 0.9, 0.02)
    assert estimates[-1] > 0.05 * 0.22**-0.4  # The run reaches the bound and raises it.
    assert scales[1] < scales[-1] / 2
    assert sizes[-1] < 1  # The gradient has collapsed.
    optimizer = gx.auto(220, learning_rate_scale=0.9, weight_decay=0.02, orthogonalize=False)
    with jax.numpy_dtype_promotion("strict"):
        actual, _ = apply_gradient_stack(optimizer, params, grads)
    chex.assert_trees_all_close(actual, expected, rtol=1e-7)


def test_orthogonalized_step_is_the_same_in_either_layout_and_for_colliding_names():
    rng = np.random.default_rng(0)
    weights, grads = rng.normal(0, 0.1, (8, 40)), rng.normal(size=(12, 8, 40))

    def build_tree(x):
        return {"a/kernel": x, "a": {"kernel": x, "weight": x.swapaxes(-1, -2)}}

    optimizer = gx.auto(100, orthogonalize=True)
    params, _ = apply_gradient_stack(optimizer, build_tree(weights), build_tree(grads))
    chex.assert_trees_all_close(params, build_tree(params["a/kernel"]), atol=1e-6)
    assert np.abs(params["a/kernel"] - weights).max() > 1e-4


def test_orthogonalizes_on_every_backend_with_the_same_state():
    def count_products(platform, **options):
        optimizer, params = gx.auto(10, **options), jnp.ones((8, 8))
        state = jax.eval_shape(optimizer.init, params)
        traced = jax.jit(optimizer.update).trace(params, state, params)
        return traced.lower(lowering_platforms=(platform,)).as_text().count("dot_general"), state

    plain_count, plain_state = count_products("cpu", orthogonalize=False)
    assert count_products("cpu") == count_products("cuda") == (plain_count + 12, plain_state)


@pytest.mark.parametrize(("width", "factor"), [(64, 1), (1024, 4**-0.345)])
def test_a_wide_model_has_a_lower_bound_and_no_basis(width, factor):
    params = {"kernel": jnp.ones((width, width + 1)), "embedding": jnp.ones((2, 3))}
    optimizer = gx.auto(10**6, orthogonalize=False)
    state = optax.tree.set(jax.jit(optimizer.init)(params), distance=jnp.float32(1))
    _, state = jax.jit(optimizer.update)(params, state, params)
    bound = 0.05 * 1000**-0.4 * factor
    np.testing.assert_allclose(optax.tree.get(state, "last_estimate"), bound, rtol=1e-5)
    assert bool(jax.tree.leaves(optax.tree.get(state, "bases"))) == (width < 256)


def compute_squared_error(params, x, y):
    return jnp.mean((x @ params["kernel"] + params["bias"] - y) ** 2)


@functools.partial(jax.jit, static_argnames="has_horizon")
def fit_linear(params, data, step_count, total_steps, loss_scale=1.0, has_horizon=True):
    """`loss_scale` is a factor for all steps, or for each of the first 500."""
    factors = jnp.broadcast_to(loss_scale, 500)
    scale_loss = optax.scale_by_schedule(lambda k: factors[jnp.minimum(k, 499)])
    optimizer = optax.chain(scale_loss, gx.auto(total_steps if has_horizon else None))
    params, state = train_model(optimizer, compute_squared_error, params, data, step_count)
    points = gx.eval_params(params, state), params
    return [compute_squared_error(point, *data) for point in points]


def make_linear_problem(rank=100, target_scale=1.0, noise=0.1):
    """Data whose best loss is about `noise`² times `target_scale`², and the true kernel."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, rank)) @ np.linalg.qr(rng.normal(size=(100, rank)))[0].T
    kernel = target_scale * rng.normal(size=(100, 20)) / np.sqrt(rank)
    return (x, x @ kernel + target_scale * noise * rng.normal(size=(2000, 20))), kernel


ZEROS = {"kernel": np.zeros((100, 20)), "bias": np.zeros(20)}
RANDOM = ZEROS | {"kernel": np.random.default_rng(1).normal(0, 0.1, (100, 20))}


@pytest.mark.parametrize("start", [ZEROS, RANDOM], ids=["zeros", "random"])
@pytest.mark.parametrize(
    ("rank", "target_scale", "loss_scale"),
    [(100, 1, 1e-20), (100, 1, 1e20), (1, 1, 1), (100, 1e4, 1)],
    ids=["tiny loss", "huge loss", "collinear inputs", "distant solution"],
)
def test_reaches_the_noise_level(start, rank, target_scale, loss_scale):
    data, _ = make_linear_problem(rank, target_scale)
    loss, _ = fit_linear(start, data, 500, 500, float(loss_scale))
    assert loss < 1.15 * (0.1 * target_scale) ** 2


@pytest.mark.parametrize("step", [1, 250])
def test_recovers_from_a_huge_gradient(step):
    factors = np.where(np.arange(500) == step, 1e30, 1)
    assert fit_linear(RANDOM, make_linear_problem()[0], 500, 500, factors)[0] < 1.15 * 0.1**2


def test_soap_recovers_from_a_huge_gradient():
    data, rate = (
        jax.tree.map(jnp.asarray, make_linear_problem()[0]),
        optax.linear_schedule(0.01, 0, 600),
    )
    spike = optax.scale_by_schedule(lambda k: jnp.where(k == 400, 1e30, 1))
    optimizer = optax.chain(spike, gx.soap(rate, b1=0.9, max_size=20))
    params, _ = train_model(optimizer, compute_squared_error, RANDOM, data, 600)
    assert compute_squared_error(params, *data) < 2 * 0.1**2


def test_a_tiny_start_grows():
    start = ZEROS | {"kernel": 1e-4 * RANDOM["kernel"]}
    assert fit_linear(start, make_linear_problem()[0], 500, 500, 1.0)[0] < 1.15 * 0.1**2


def test_noisy_batches_from_a_zero_start_do_not_raise_the_learning_rate():
    problem = gx.problems.least_squares(condition=10, noise=0.5)

    def compute_loss(params, *batch):
        return problem.loss(params, batch)

    params, state = train_model(gx.auto(), compute_loss, problem.params, problem.data, 4000, 4)
    assert problem.value(gx.eval_params(params, state)) < 1.05 * problem.value(problem.optimum)


def test_a_siren_fits_an_image():
    image = load_sample_image("flower.jpg")[21:405, 128:512].reshape(32, 12, 32, 12, 3).mean((1, 3))
    rng, widths = np.random.default_rng(0), (2, 64, 64, 3)
    order, grid = rng.permutation(32**2), np.stack(np.meshgrid(*[np.linspace(-1, 1, 32)] * 2), -1)
    data = [jnp.asarray(x.reshape(32**2, -1)[order]) for x in (grid, image / 127.5 - 1)]
    limits = 1 / 2, *[(6 / 64) ** 0.5 / 30] * 2
    start = [
        {"kernel": rng.uniform(-limit, limit, (n, m)), "bias": rng.uniform(-1, 1, m) / n**0.5}
        for limit, n, m in zip(limits, widths, widths[1:], strict=False)
    ]

    def compute_loss(layers, x, y):
        for layer in layers[:-1]:
            x = jnp.sin(30 * (x @ layer["kernel"] + layer["bias"]))
        return compute_squared_error(layers[-1], x, y)

    loss, adam_loss = (
        compute_loss(train_model(optimizer, compute_loss, start, data, 400, 128)[0], *data)
        for optimizer in (gx.auto(400), optax.adam(optax.linear_schedule(1e-3, 0, 400)))
    )
    assert loss < 2 * adam_loss < data[1].var() / 10


def test_a_bias_before_batch_norm_stays_and_one_after_it_trains():
    def compute_loss(params, x, y):
        x = nn.standardize(x @ params["kernel"] + params["bias"], 0)
        return jnp.mean((x + params["shift"] - y - 1) ** 2)

    data = jax.tree.map(jnp.asarray, make_linear_problem()[0])
    params, _ = train_model(gx.auto(), compute_loss, RANDOM | {"shift": np.zeros(20)}, data, 1000)
    np.testing.assert_allclose(params["bias"], 0, atol=0.01)
    np.testing.assert_allclose(params["shift"], 1, atol=0.2)


def test_a_large_output_bias_does_not_change_the_step():
    (x, y), _ = make_linear_problem()
    loss, _ = fit_linear(RANDOM | {"bias": np.full(20, 1e4)}, (x, y + 1e4), 500, 500, 1.0)
    assert loss < 1.15 * 0.1**2


def test_keeps_training_past_total_steps_without_a_jump():
    data, _ = make_linear_problem()
    assert fit_linear(RANDOM, data, 1000, 10, 1.0)[0] < 1.5 * 0.1**2
    at_horizon, later = (fit_linear(RANDOM, data, count, 500, 1.0)[0] for count in (500, 550))
    assert later < 1.02 * at_horizon


def test_fine_tuning_never_moves_far_from_good_weights():
    data, kernel = make_linear_problem()
    start = ZEROS | {"kernel": 1.05 * kernel}
    losses = [fit_linear(start, data, count, 200, 1.0)[0] for count in range(0, 201, 10)]
    assert max(losses) < 1.5 * losses[0]
    assert losses[-1] < 1.05 * 0.1**2


def test_without_a_horizon_eval_params_is_good_at_any_step():
    data, _ = make_linear_problem()
    for step_count in (400, 1000, 3000):
        averaged, last = fit_linear(RANDOM, data, step_count, None, has_horizon=False)
        assert averaged < min(1.1 * 0.1**2, last)


@functools.cache
def split_digits():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return [(images[part] / 16, labels[part]) for part in np.split(order, [1300])]


def compute_cross_entropy(params, x, labels):
    *hidden_layers, last = params["layers"]
    for layer in hidden_layers:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    # Two more classes, which the leaf `mask` rules out if there is one.
    logits = x @ last["kernel"] + last["bias"] + params.get("mask", 0)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@functools.partial(jax.jit, static_argnames="orthogonalize")
def fit_digits(params, step_count, orthogonalize=True):
    train_data, held_out = jax.tree.map(jnp.asarray, split_digits())
    params, _ = train_model(
        gx.auto(step_count, orthogonalize=orthogonalize),
        compute_cross_entropy,
        params,
        train_data,
        step_count,
    )
    return compute_cross_entropy(params, *held_out), params


def init_mlp(constant):
    rng = np.random.default_rng(0)
    layers = [
        {"kernel": rng.normal(0, fan_in**-0.5, (fan_in, fan_out)), "bias": np.zeros(fan_out)}
        for fan_in, fan_out in ((64, 32), (32, 32), (32, 12))
    ]
    mask = np.where(np.arange(12) < 10, 0, constant)[None]
    return {"layers": layers, "mask": mask, "frozen": np.full((2, 2), constant)}


@pytest.mark.parametrize("constant", [-1e4, -1e9, -np.inf])
def test_a_leaf_of_large_constants_is_harmless_and_a_frozen_one_unchanged(constant):
    loss, params = fit_digits(init_mlp(constant), 500)
    assert loss < 0.15
    np.testing.assert_array_equal(params["frozen"], constant)


@pytest.mark.parametrize("orthogonalize", [False, True])
def test_a_long_run_on_separable_data_does_not_diverge(orthogonalize):
    loss, params = fit_digits(init_mlp(-1e4), 10_000, orthogonalize)
    assert loss < 0.15
    kernels = [layer["kernel"] for layer in params["layers"]]
    assert optax.tree.norm(kernels) < (50 if orthogonalize else 36)  # optax.adamw(1e-3): 21.
    if not orthogonalize:
        assert optax.tree.norm(params["layers"]) < 50


def test_a_zero_head_on_frozen_features_trains_in_50_steps():
    head = {"kernel": np.zeros((64, 10)), "bias": np.zeros(10)}
    assert fit_digits({"layers": [head], "backbone": np.ones(3)}, 50)[0] < 0.96


@pytest.mark.parametrize("step_count", [500, 5000])
def test_softmax_regression_from_zero_neither_lags_nor_diverges(step_count):
    head = {"kernel": np.zeros((64, 10)), "bias": np.zeros(10)}
    assert fit_digits({"layers": [head], "backbone": np.ones(3)}, step_count)[0] < 0.14


def test_unscaled_features_do_not_stall_any_seed():
    x, y = make_friedman3(4096, noise=0.01, random_state=0)  # Feature scales from 1 to 1,700.
    data = jnp.asarray(x), jnp.asarray(y)[:, None]
    model = nn.Sequential([nn.Dense(96), nn.gelu, nn.Dense(48), nn.gelu, nn.Dense(1)])

    def compute_loss(params, x, y):
        return jnp.mean((model.apply(params, x) - y) ** 2)

    @jax.jit
    def fit_seed(seed):
        params = model.init(jax.random.key(seed), data[0])
        params, _ = train_model(gx.auto(3000), compute_loss, params, data, 3000, 64)
        return compute_loss(params, *data)

    assert max(fit_seed(seed) for seed in range(3)) < y.var() / 4


@pytest.mark.parametrize(("noise", "growth"), [(0.0, 1.05), (0.5, 1.0)])
def test_the_estimate_grows_under_a_steady_gradient_however_little_the_weights_move(noise, growth):
    grads = 1 + noise * np.random.default_rng(0).normal(size=(41, 100))
    shorten = gx.map_direction(lambda d: 1e-6 * d)
    optimizer = optax.chain(shorten, gx.lr_schedule(1.0, gx.policies.bounded_prodigy(1.0)))
    _, state = apply_gradient_stack(optimizer, jnp.ones(100), grads)
    np.testing.assert_allclose(gx.diagnostics(state)["learning_rate"], 1e-3 * growth**40, rtol=1e-4)


def build_abstract_transformer(layer_count, width=256):
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layers = [{"kernel": shape, "bias": shape[1:]} for shape in shapes * layer_count]
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
        {"embedding": (4096, width), "layers": layers},
        is_leaf=lambda node: isinstance(node, tuple),
    )


@pytest.mark.parametrize(("total_steps", "copy_count"), [(1000, 2.2), (None, 3.2)])
def test_state_is_within_a_tenth_of_adamw_plus_the_average(total_steps, copy_count):
    params = build_abstract_transformer(2)
    state = jax.eval_shape(gx.auto(total_steps).init, params)
    state_size, param_size = (sum(x.size for x in jax.tree.leaves(t)) for t in (state, params))
    assert state_size < copy_count * param_size


def test_products_do_not_grow_with_the_layer_count():
    def count_operations(layer_count):
        optimizer, params = (
            gx.auto(100, orthogonalize=True),
            build_abstract_transformer(layer_count),
        )
        state = jax.eval_shape(optimizer.init, params)
        text = jax.jit(optimizer.update).lower(params, state, params).as_text()
        return text.count("dot_general")

    assert count_operations(2) == count_operations(4)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"total_steps": 0}, ValueError),
        ({"learning_rate_scale": -1}, ValueError),
        ({"orthogonalize": "gpu"}, TypeError),
    ],
)
def test_an_invalid_argument_is_named(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        gx.auto(**arguments)


def test_rescale_gradient_follows_its_formula(x64):
    factors = [0, 1e-3, 1e-3, 1e4, 1e4, 0, 1e-5, 1e-3, 1]
    grads = np.random.default_rng(0).normal(size=(9, 5)) * np.array(factors)[:, None]
    W, unit = 0, np.abs(grads[1]).mean()
    peak = unit
    for g in grads[np.nonzero(factors)]:
        size = min(np.abs(g).mean(), 10 * peak)
        W, peak = W - g / np.abs(g).mean() * size / unit, max(0.99 * peak, size)
    optimizer = optax.chain(gx.rescale_gradient(), gx.lr_schedule(1.0))
    chex.assert_trees_all_close(apply_gradient_stack(optimizer, 0 * W, grads)[0], W, rtol=1e-10)


def test_balanced_correction_follows_its_formula(x64):
    grads = np.random.default_rng(0).normal(size=(20, 5, 7)) * np.geomspace(0.01, 1, 5)[:, None]
    W = v = 0
    for g in grads:
        v = 0.9 * v + 0.1 * g**2
        r = (v.mean(1, keepdims=True) / v.mean() + 0.01) ** (-1 / 3)
        W = W - 0.1 * g * r / np.sqrt(np.mean(r**2)) / (np.sqrt(v) + 1e-4 * np.sqrt(v.mean()))
    optimizer = optax.chain(
        gx.ema_second_moment(0.9), gx.balanced_correction(), gx.lr_schedule(0.1)
    )
    chex.assert_trees_all_close(apply_gradient_stack(optimizer, 0 * W, grads)[0], W, rtol=1e-10)


def test_sampled_prodigy_estimates_the_whole_one():
    target = {"a": np.random.default_rng(0).normal(size=(300, 200)), "b": np.full(5000, 0.1)}

    def compute_loss(params, _):
        return optax.tree.norm(optax.tree.sub(params, target), squared=True)

    def find_learning_rate(sampled):
        optimizer = gx.adam(1.0, policy=gx.policies.prodigy(sampled=sampled))
        _, state = train_model(
            optimizer, compute_loss, optax.tree.zeros_like(target), [jnp.ones(1)], 60
        )
        return gx.diagnostics(state)["learning_rate"]

    np.testing.assert_allclose(find_learning_rate(True), find_learning_rate(False), rtol=0.2)


def test_each_sample_of_the_tree_is_compiled_once():
    """Without a barrier, XLA compiles the concatenation of all leaves into each of its uses."""
    optimizer, params = gx.sgd(1.0, policy=gx.policies.bounded_prodigy(0.1)), [jnp.ones(3)] * 2
    text = jax.jit(optimizer.update).lower(params, optimizer.init(params), params).as_text()
    assert text.count("optimization_barrier") == 2  # Of the gradient and of the weights.


def test_the_cpu_step_makes_no_lapack_call():
    """Concurrent batched calls can block every thread of XLA's pool, and never return."""
    optimizer, params = gx.auto(10), jnp.ones((3, 40, 8))
    lowered = jax.jit(optimizer.update).lower(
        params, jax.eval_shape(optimizer.init, params), params
    )
    calls = [line for line in lowered.as_text().splitlines() if "@lapack" in line]
    assert not calls
