"""Bad input names the argument, the value and the fix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gsgd_optax as gx

PARAMS = {"w": jnp.ones(3), "b": jnp.ones(1)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gx.ema_first_moment(1.5), r"decay must be in \[0, 1\), got 1.5"),
        (lambda: gx.gsgd(0.1, b1=1.5), r"b1 must be in \[0, 1\), got 1.5"),
        (lambda: gx.adam(0.1, b2=1), r"b2 must be in \[0, 1\), got 1"),
        (lambda: gx.adam(0.1, eps=-1e-8), "eps must be in .* got -1e-08"),
        (lambda: gx.adam("1e-3"), "learning_rate must be one number .* got '1e-3'"),
        (lambda: gx.adadelta(None), "learning_rate must be one number .* got None"),
        (lambda: gx.sgd(float("nan")), "learning_rate must be in .* got nan"),
        (lambda: gx.sgd(np.float32(-1)), "learning_rate must be in .* got -1"),
        (lambda: gx.sgd(np.ones(2)), "learning_rate must be one number"),
        (lambda: gx.sgd(0.1, dampening=2), r"dampening must be in \[0, 1\], got 2"),
        (lambda: gx.adamw(0.1, weight_decay=-1), "weight_decay must be in .* got -1"),
        (lambda: gx.adam(0.1, residual_bits=4), "residual_bits must be .* got 4"),
        (lambda: gx.map_direction("sign"), "fn must be a function"),
        (lambda: gx.muon(0.1, ns_coeffs="fast"), "coefficients must be .* got 'fast'"),
        (lambda: gx.muon(0.1, preconditioning="l1"), "normalization must be .* got 'l1'"),
        (lambda: gx.soap(0.1, max_size=0), "max_size must be at least 1, got 0"),
        (lambda: gx.pytorch.muon(adjust_lr_fn="rms"), "adjust_lr_fn must be .* got 'rms'"),
        (lambda: gx.extend.make_stage("a", None, {"mu": 0}), "state_spec must be a NamedTuple"),
        (lambda: gx.heavy_ball(-0.1), "momentum must be in .* got -0.1"),
        (lambda: gx.pytorch.adam(betas=(0.9, 1.0)), r"betas\[1\] must be in"),
        (lambda: gx.pytorch.adam(lr=-1), "lr must be in"),
        (lambda: gx.adam(0.1, state_dtype=jnp.float16), "state_dtype .* use bfloat16"),
        (lambda: gx.adam(0.1, mu_dtype="float16"), "mu_dtype .* use bfloat16"),
        (lambda: gx.lr_schedule(0.1, "polyak"), "policy must be a function"),
        (lambda: gx.lr_schedule(0.1, gx.policies.polyak), r"policy must take .* call it"),
        (lambda: gx.heavy_ball(gx.momentum.fista), r"momentum must take .* call it"),
        (lambda: gx.first_moment(optax.trace), "tx must be an optax transform"),
        (lambda: gx.triple_momentum(1.0, 2.0), "mu must be at most L"),
        (lambda: gx.momentum.chambolle_dossal(1), r"a must be in \[2"),
        (lambda: gx.policies.barzilai_borwein(4), "variant must be 1, 2 or 3, got 4"),
        (lambda: gx.policies.step_decay(0.5, 0), "every must be at least 1, got 0"),
    ],
)
def test_a_bad_hyperparameter_raises_at_construction(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([gx.ema_first_moment(), optax.scale(2)], "move any ordinary optax transform"),
        ([gx.ema_first_moment(), optax.clip_by_global_norm(1)], "move any ordinary"),
        ([gx.ema_first_moment(), gx.momentum_buffer()], "writes m, which ema_first_moment has"),
        ([gx.heavy_ball(), gx.heavy_ball()], "already written: remove one"),
        ([gx.heavy_ball(), gx.combine_moments()], "move it after combine_moments"),
        ([gx.map_direction(jnp.sign), gx.ema_first_moment()], "move it before map_direction"),
        ([gx.map_direction(jnp.sum)], r"fn must keep the shape \(1,\)"),
        ([gx.ema_second_moment(), gx.orthogonalize()], "writes v but nothing uses it"),
        ([gx.eigenbasis(gx.heavy_ball())], "move heavy_ball"),
        ([gx.cautious(), gx.ema_first_moment()], "move that stage before cautious"),
        ([gx.ema_first_moment(), gx.ascend()], "move it before ema_first_moment"),
        ([gx.belief_second_moment(), gx.variance_correction()], r"add gx\.ema_first_moment"),
        ([gx.decoupled_weight_decay(0.1, {"w": True})], "mask has no entry for b"),
    ],
)
def test_a_wrong_chain_raises_with_the_fix(stages, message):
    optimizer = optax.chain(*stages, gx.lr_schedule(0.1))
    with pytest.raises(ValueError, match=message):
        jax.jit(optimizer.update)(PARAMS, optimizer.init(PARAMS), PARAMS)


@pytest.mark.parametrize("params", [PARAMS, jnp.ones(2), np.ones(2), [1.0]])
def test_an_open_chain_raises_by_apply_updates_and_by_jit(params):
    optimizer = gx.ema_first_moment()
    with pytest.raises(ValueError, match="lr_schedule"):
        optax.apply_updates(params, optimizer.update(params, optimizer.init(params))[0])
    with pytest.raises(ValueError, match="lr_schedule"):
        jax.jit(optimizer.update)(params, optimizer.init(params))


@pytest.mark.parametrize(
    "optimizer",
    [
        gx.adamw(0.1),
        gx.sgd(0.1, weight_decay=0.1),
        gx.nesterov(0.1, prox=lambda x, _: x),
        gx.lr_schedule(0.1, gx.policies.dog()),
    ],
)
def test_missing_params_are_named(optimizer):
    with pytest.raises(ValueError, match=r"needs params: call update\(grads, state, params\)"):
        optimizer.update(PARAMS, optimizer.init(PARAMS))


@pytest.mark.parametrize("params", [PARAMS, None])
@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"w": jnp.ones(3)}, r"b: absent against \(1,\)"),
        ({"w": jnp.ones(1), "b": jnp.ones(1)}, r"w: \(1,\) against \(3,\)"),
        (jnp.ones(3), "<root>"),
        ({"params": PARAMS}, "params/b"),
    ],
)
def test_gradients_of_another_structure_raise(grads, message, params):
    optimizer = gx.adam(0.1)
    with pytest.raises(ValueError, match=f"grads must have the structure.*{message}"):
        optimizer.update(grads, optimizer.init(PARAMS), params)


def test_a_state_from_other_params_or_another_optimizer_raises():
    with pytest.raises(ValueError, match="shapes that init saw"):
        gx.adam(0.1).update(jnp.ones(3), gx.adam(0.1).init(jnp.ones(1)), jnp.ones(3))
    with pytest.raises(ValueError, match="not from this optimizer's init"):
        gx.adam(0.1).update(1.0, gx.gsgd(0.1).init(1.0), 1.0)


@pytest.mark.parametrize(
    ("policy", "name"), [(gx.policies.polyak(), "value"), (gx.policies.cauchy(), "value_fn")]
)
def test_a_missing_extra_argument_is_named(policy, name):
    optimizer = gx.lr_schedule(0.1, policy)
    with pytest.raises(ValueError, match=f"needs {name}: call"):
        optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS)
