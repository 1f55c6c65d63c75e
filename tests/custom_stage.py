"""A stage as a user would write it, with two buffers and nothing but its formula."""

from typing import Any, NamedTuple

import jax

import gsgd_optax as gx


class TwoSpeedState(NamedTuple):
    fast: Any
    slow: Any


def make_custom_optimizer(rate, state_dtype=None, policy=None):
    def update(context, state):
        fast = state.update_average("fast", 0.5, context.g)
        slow = state.update_value("slow", lambda x, g: x + 0.1 * (g - x), context.g)
        return context.write(m=jax.tree.map(lambda a, b: a + b, fast, slow))

    spec = TwoSpeedState(gx.extend.Buffer(), gx.extend.Buffer())
    stage = gx.extend.make_stage("two_speed", update, spec, state_dtype=state_dtype)
    return gx.extend.make_preset(stage, gx.lr_schedule(rate, policy), state_dtype=state_dtype)
