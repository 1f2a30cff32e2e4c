"""Deep Q-learning on CartPole, whose moving targets need a step size that can fall."""

import keras
import numpy as np
import pytest

from keras_taso import GOD, TASO
from tests.support import requires_backend

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = requires_backend("jax")

STEP_COUNT, ENVIRONMENT_COUNT, EPISODE_LENGTH = 8_000, 4, 200
BATCH_SIZE, DISCOUNT, TARGET_PERIOD = 64, 0.99, 100


def simulate(states, actions):
    """Returns the next states, and whether each is within CartPole's limits."""
    _, speed, angle, spin = states.T
    sine, cosine = jnp.sin(angle), jnp.cos(angle)
    push = (jnp.where(actions, 10, -10) + 0.05 * spin**2 * sine) / 1.1
    torque = (9.8 * sine - cosine * push) / (2 / 3 - cosine**2 / 22)
    states += 0.02 * jnp.stack([speed, push - torque * cosine / 22, spin, torque], 1)
    return states, (abs(states[:, 0]) < 2.4) & (abs(states[:, 2]) < 0.209)


def reset_states(key, count):
    return (jax.random.uniform(key, (count, 4)) - 0.5) / 10


def build_q_network(seed):
    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(2)])


def test_the_mean_return_reaches_180():
    model, optimizer = build_q_network(0), GOD(TASO.late(1.0, total_steps=STEP_COUNT))
    optimizer.build(model.trainable_variables)

    def predict(weights, states):
        return model.stateless_call(weights, [], states)[0]

    def compute_loss(weights, target, batch):
        states, actions, next_states, is_alive = batch
        expected = 1 + DISCOUNT * is_alive * predict(target, next_states).max(1)
        values = predict(weights, states)[jnp.arange(BATCH_SIZE), actions]
        return jnp.mean((values - expected) ** 2)

    def train_step(carry, inputs):
        (weights, slots, target, states, ages, replay), (step, key) = carry, inputs
        explore_key, action_key, batch_key, reset_key = jax.random.split(key, 4)
        epsilon, shape = jnp.maximum(1 - step / 2_000, 0.05), (ENVIRONMENT_COUNT,)
        actions = jnp.where(
            jax.random.bernoulli(explore_key, epsilon, shape),
            jax.random.randint(action_key, shape, 0, 2),
            predict(weights, states).argmax(1),
        )
        next_states, is_alive = simulate(states, actions)
        transition = states, actions, next_states, is_alive
        replay = jax.tree.map(lambda x, new: x.at[step].set(new), replay, transition)
        indices = jax.random.randint(batch_key, (BATCH_SIZE,), 0, shape[0] * (step + 1))
        batch = jax.tree.map(lambda x: x[divmod(indices, shape[0])], replay)
        gradients = jax.grad(compute_loss)(weights, target, batch)
        weights, slots = optimizer.stateless_apply(slots, gradients, weights)
        target = jax.lax.cond(step % TARGET_PERIOD, lambda: target, lambda: weights)
        ages = (ages + 1) * is_alive % EPISODE_LENGTH
        states = jnp.where(ages[:, None], next_states, reset_states(reset_key, *shape))
        return (weights, slots, target, states, ages, replay), None

    @jax.jit
    def train_and_evaluate(weights, slots, key):
        states, ages = reset_states(key, ENVIRONMENT_COUNT), jnp.zeros(4, int)
        replay = jax.tree.map(
            lambda x: jnp.zeros((STEP_COUNT, *x.shape), x.dtype),
            (states, ages, states, ages > 0),
        )
        inputs = jnp.arange(STEP_COUNT), jax.random.split(key, STEP_COUNT)
        carry = weights, slots, weights, states, ages, replay
        (weights, *_), _ = jax.lax.scan(train_step, carry, inputs)

        def play_step(carry, _):
            states, was_alive = carry
            states, is_alive = simulate(states, predict(weights, states).argmax(1))
            return (states, was_alive & is_alive), was_alive.mean()

        start = reset_states(key, 32), jnp.ones(32, bool)
        return jax.lax.scan(play_step, start, length=EPISODE_LENGTH)[1].sum()

    slots = [variable.value for variable in optimizer.variables]
    returns = [
        train_and_evaluate(
            build_q_network(seed).get_weights(), slots, jax.random.key(seed)
        )
        for seed in range(10)
    ]
    assert np.mean(returns) >= 180, returns
