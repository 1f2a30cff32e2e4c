"""Rprop (Riedmiller and Braun, 1993) without backtracking, as implemented in torch."""

import keras
from keras import ops


class Rprop(keras.optimizers.Optimizer):
    """`learning_rate` is the initial step size. Intended for full-batch training."""

    def __init__(
        self, learning_rate=0.01, etas=(0.5, 1.2), step_size_bounds=(1e-6, 50.0)
    ):
        super().__init__(learning_rate)
        self.etas, self.step_size_bounds = etas, step_size_bounds

    def build(self, variables):
        super().build(variables)
        step_size_initializer = keras.initializers.Constant(float(self.learning_rate))
        self.previous_signs, self.step_sizes = self.add_optimizer_variables(
            variables, ["sign", "step_size"], ["zeros", step_size_initializer]
        )

    def update_step(self, gradient, variable, learning_rate):
        index = self._get_variable_index(variable)
        sign, (eta_minus, eta_plus) = ops.sign(gradient), self.etas
        sign_product = sign * self.previous_signs[index].value
        factor = ops.where(
            sign_product > 0, eta_plus, ops.where(sign_product < 0, eta_minus, 1.0)
        )
        step_size = ops.clip(
            self.step_sizes[index].value * factor, *self.step_size_bounds
        )
        # Skips the update of weights whose gradient changed sign.
        sign = ops.where(sign_product < 0, 0.0, sign)
        self.assign(self.previous_signs[index], sign)
        self.assign(self.step_sizes[index], step_size)
        self.assign_sub(variable, sign * step_size)
