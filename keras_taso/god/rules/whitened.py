"""The whitened rule, after SWAN (arXiv:2412.13148) and Muon."""

from keras_taso._backend import Tensor
from keras_taso._backend.update_spec import UpdateSpec
from keras_taso.god.rules.base import Step
from keras_taso.god.rules.scaled import ScaledRule

# A matrix with a side up to this length is a model's input or output, or an adapter.
MAX_NARROW_WIDTH = 16


class WhitenedRule(ScaledRule):
    """The scaled rule, with each hidden matrix's `u` replaced by its matrix sign."""

    def build_update(self, step: Step, index: int, gradient: Tensor) -> UpdateSpec:
        spec, layout = super().build_update(step, index, gradient), self.layouts[index]
        is_hidden = not layout.is_table and min(layout.matrix_shape) > MAX_NARROW_WIDTH
        return spec._replace(orthogonalize=is_hidden)
