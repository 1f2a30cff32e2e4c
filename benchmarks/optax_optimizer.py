"""Runs an optax optimizer in `fit()`, on JAX or in eager torch."""

import jax
import keras
import numpy as np

BACKEND = keras.backend.backend()


def _to_jax(tensor):
    tensor = keras.ops.convert_to_tensor(tensor)
    return tensor if BACKEND == "jax" else jax.numpy.array(tensor.detach().numpy())


def _from_jax(array):
    # Copies, because Prodigy's state aliases the weights, whose buffers fit() donates.
    return array.copy() if BACKEND == "jax" else np.array(array)


class OptaxOptimizer(keras.optimizers.Optimizer):
    """Wraps the optax transformation that `build_transform(learning_rate)` returns."""

    def __init__(self, build_transform, learning_rate):
        super().__init__(learning_rate=learning_rate)
        self._init = build_transform(1.0).init
        self._update = jax.jit(
            lambda rate, *inputs: build_transform(rate).update(*inputs)
        )

    def build(self, variables):
        super().build(variables)
        state = self._init([_to_jax(variable) for variable in variables])
        leaves, self._treedef = jax.tree.flatten(state)
        self._slots = [self.add_variable(x.shape, dtype=x.dtype.name) for x in leaves]
        self._assign_state(state)

    def _assign_state(self, state):
        for slot, leaf in zip(self._slots, jax.tree.leaves(state), strict=True):
            slot.assign(_from_jax(leaf))

    def _backend_update_step(self, gradients, variables, learning_rate):
        gradients, slots, weights = (
            [_to_jax(x) for x in group] for group in (gradients, self._slots, variables)
        )
        state = self._treedef.unflatten(slots)
        updates, state = self._update(_to_jax(learning_rate), gradients, state, weights)
        for variable, update in zip(variables, updates, strict=True):
            variable.assign_add(_from_jax(update))
        self._assign_state(state)
