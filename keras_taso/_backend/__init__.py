"""All that differs by backend, and every use of a private part of Keras.

`backend` implements the interface in `base.py`. `apply_updates(specs)` applies a list
of `UpdateSpec`s as `reference.py` defines, and returns their `GradientStatistics`.
`materialize_tensor(x)` keeps a compiler from recomputing `x` in each consumer.
"""

from importlib import import_module

import keras

from keras_taso._backend.base import Backend, Tensor, Variable

__all__ = ["Tensor", "Variable", "apply_updates", "backend"]

_class_path, _update_module = {
    "tensorflow": ("tensorflow.TensorFlowBackend", "xla"),
    "jax": ("jax.JaxBackend", "xla"),
    "torch": ("torch.ops.TorchBackend", "torch.dispatch"),
    # Keras's other backends cannot train, but they load compiled models.
}.get(keras.backend.backend(), ("base.Backend", "xla"))

_module, _class_name = f"{__name__}.{_class_path}".rsplit(".", 1)
backend: Backend = getattr(import_module(_module), _class_name)()
# Imported last, because it uses `backend`.
_updates = import_module(f"{__name__}.{_update_module}")
apply_updates, materialize_tensor = _updates.apply_updates, _updates.materialize_tensor
