"""PPO (Schulman et al. 2017) on the swing-up of a pendulum, as a model that returns its loss."""

import jax
import jax.numpy as jnp
from flax import linen as nn

EPISODE_LENGTH, ROLLOUT_INTERVAL, MINIBATCH_COUNT = 96, 16, 8
DISCOUNT, TRACE_DECAY, CLIP_RANGE = 0.95, 0.9, 0.2


def apply_network(layers, states):
    angle, speed = states[..., 0], states[..., 1]
    x = jnp.stack([jnp.cos(angle), jnp.sin(angle), speed / 4], -1)
    for layer in layers[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return (x @ layers[-1]["kernel"] + layers[-1]["bias"])[..., 0]


def init_network(key, output_scale):
    shapes = (3, 64), (64, 64), (64, 1)
    return [
        {"kernel": nn.initializers.orthogonal(scale)(key, shape), "bias": jnp.zeros(shape[1])}
        for key, shape, scale in zip(
            jax.random.split(key, 3), shapes, (2**0.5, 2**0.5, output_scale), strict=True
        )
    ]


def simulate_episodes(actor, states, noise):
    """Return the states, actions and costs of each time step. An angle of 0 is upright."""

    def take_step(states, noise):
        actions = apply_network(actor, states) + noise
        angle, speed, torque = *states.T, jnp.clip(2 * actions, -3, 3)
        cost = ((angle + jnp.pi) % (2 * jnp.pi) - jnp.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        speed = jnp.clip(speed + 0.05 * (15 * jnp.sin(angle) + 3 * torque), -8, 8)
        return jnp.stack([angle + 0.05 * speed, speed], -1), (states, actions, cost)

    return jax.lax.scan(take_step, states, noise)[1]


def compute_log_probability(actor, log_scale, states, actions):
    return -(((actions - apply_network(actor, states)) / jnp.exp(log_scale)) ** 2) / 2 - log_scale


def collect_rollout(actor, critic, log_scale, starts, noise):
    """Return states, actions, log probabilities, advantages and returns, split into minibatches."""
    states, actions, costs = simulate_episodes(actor, starts, jnp.exp(log_scale) * noise)
    values = apply_network(critic, states)
    errors = -0.05 * costs + DISCOUNT * jnp.concatenate([values[1:], values[-1:]]) - values
    _, advantages = jax.lax.scan(
        lambda later, error: (error + DISCOUNT * TRACE_DECAY * later,) * 2,
        jnp.zeros(len(starts)),
        errors,
        reverse=True,
    )
    log_probabilities = compute_log_probability(actor, log_scale, states, actions)
    arrays = states, actions, log_probabilities, nn.standardize(advantages, (0, 1))
    return [
        x.reshape(-1, MINIBATCH_COUNT, *x.shape[1:]).swapaxes(0, 1)
        for x in (*arrays, advantages + values)
    ]


class PendulumPPO(nn.Module):
    """Takes a start state and the exploration noise of each episode.

    In training it returns PPO's loss, and in evaluation the mean cost of the policy without noise.
    """

    @nn.compact
    def __call__(self, episodes):
        actor = self.param("actor", init_network, 0.01)
        critic = self.param("critic", init_network, 1.0)
        log_scale = self.param("log_scale", nn.initializers.zeros, ())
        starts, noise = episodes[:, :2], episodes[:, 2:].T
        if not self.is_mutable_collection("rollout"):
            return simulate_episodes(actor, starts, 0 * noise)[2].mean(0)

        def collect_arrays():
            return jax.lax.stop_gradient(collect_rollout(actor, critic, log_scale, starts, noise))

        count = self.variable("rollout", "count", lambda: jnp.int32(-1))
        stored = self.variable("rollout", "arrays", collect_arrays)
        is_due = count.value % ROLLOUT_INTERVAL == 0
        stored.value = jax.lax.cond(is_due, collect_arrays, lambda: stored.value)
        states, actions, old, advantages, returns = (
            x[count.value % MINIBATCH_COUNT] for x in stored.value
        )
        count.value += 1
        ratio = jnp.exp(compute_log_probability(actor, log_scale, states, actions) - old)
        clipped_ratio = jnp.clip(ratio, 1 - CLIP_RANGE, 1 + CLIP_RANGE)
        policy_loss = -jnp.minimum(ratio * advantages, clipped_ratio * advantages)
        return policy_loss + 0.5 * (apply_network(critic, states) - returns) ** 2
