"""The baseline optimizers that Keras does not ship."""

import keras
import numpy as np
import optax

from benchmarks.optax_optimizer import OptaxOptimizer
from benchmarks.rprop import Rprop
from tests.support import (
    apply_gradients,
    create_zero_variables,
    get_values,
    requires_backend,
    torch_only,
)


@requires_backend("jax", "torch")
def test_optax_wrapper_applies_updates_and_keeps_state():
    optimizer, variables = (
        OptaxOptimizer(lambda rate: optax.sgd(rate, 0.5), 2.0),
        create_zero_variables((1,)),
    )
    assert [apply_gradients(optimizer, variables, [1])[0].item() for _ in range(2)] == [
        2,
        3,
    ]


@torch_only
def test_rprop_matches_torch():
    import torch

    rng = np.random.default_rng(0)
    variable, reference_tensor = (
        keras.Variable(np.zeros(50, "float32")),
        torch.zeros(50),
    )
    optimizer, reference = Rprop(), torch.optim.Rprop([reference_tensor])
    for gradient in rng.normal(0.5, 1, (40, 50)).astype("float32"):
        apply_gradients(optimizer, [variable], [gradient])
        reference_tensor.grad = torch.tensor(gradient)
        reference.step()
    np.testing.assert_allclose(
        get_values([variable])[0], reference_tensor, rtol=1e-5, atol=1e-7
    )
