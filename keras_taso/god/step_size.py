"""The distance estimates, which set each auto radius's fraction of its full size.

Each is Prodigy's estimate (Mishchenko and Defazio, arXiv:2306.06101) of the distance
to a solution, in radii, from a sample of a gradient. It rises while gradients correlate
with the displacement. With `d` a variable's distance and `u` its direction:

    weighted     = learning_rate * d**2 * g
    numerator    = decay * numerator + sum(weighted * displacement)
    gradient_sum = decay * gradient_sum + weighted
    displacement = decay * displacement + step_size * u
    estimate     = numerator / sum(abs(gradient_sum))

Long sums, pooled over all variables, give a shared distance that only rises, up to 1.
Short sums give each variable an estimate of its own. A distance above the shared one
decays unless an estimate supports it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from keras_taso._backend import Tensor, Variable, backend
from keras_taso._backend.reference import EPSILON, MOMENTUM_WEIGHT
from keras_taso._backend.update_spec import SAMPLE_SIZE, Layout
from keras_taso.god.segments import Segments, concatenate_segments

SHARED_DECAY, OWN_DECAY = 0.9995, 0.98
# The initial distance is small enough for a pretrained transformer.
INITIAL_DISTANCE, POOLED_MULTIPLIER = 0.05, 2.0
# Batch normalization makes a kernel's scale irrelevant, so it tolerates larger steps.
NORMALIZED_DISTANCE = 0.5
# An estimate is usually too high above 1 if it is pooled, and above `OWN_THRESHOLD` if
# it is a variable's own. There it counts only after division by `ESTIMATE_DIVISOR`.
OWN_THRESHOLD, ESTIMATE_DIVISOR = 4.0, 10.0
# A linear model tolerates large steps, and may need 100 radii within 50 steps. It
# starts at this distance, and multiplies the estimate of a full sample by as much.
LINEAR_DISTANCE = 4.0
MAX_DISTANCE = 1e6
# Noise accumulates, so radii decay as
# (1 + steps / (DECAY_STEPS * min(shared, 1))) ** -DECAY_POWER.
DECAY_STEPS, DECAY_POWER = 200.0, 1 / 3
# One step can raise a variable's second moment by at most this multiple of itself.
SPIKE_LIMIT = 4.0


class DistanceEstimator:
    """Holds one row of samples per variable, so that an operation serves them all."""

    def __init__(
        self,
        layouts: Sequence[Layout],
        momenta: Sequence[float],
        add_variable: Callable[..., Variable],
    ) -> None:
        """`momenta` holds each variable's momentum decay, or 0."""
        self._momenta = backend.create_constant(np.array(momenta, "float32")[:, None])
        self._segments = Segments([layout.sample_size for layout in layouts])
        zeros = np.zeros(self._segments.total_size, "float32")
        self._zeros = backend.create_constant(zeros)
        weights = [x.size / max(x.sampled_element_count, 1) for x in layouts]
        self._sample_weights = backend.create_constant(np.array(weights, "float32"))
        ends = np.cumsum([layout.unit_count for layout in layouts], dtype="int64")
        self._last_unit_indices = backend.create_constant(np.maximum(ends - 1, 0))
        decays = np.array([[SHARED_DECAY], [OWN_DECAY]], "float32")
        self._decays = backend.create_constant(decays)
        # An own estimate that ignored momentum's lag could diverge. The pooled one
        # is stable without it, and rises sooner.
        lag_weights = np.array([[[0]], [[MOMENTUM_WEIGHT]]], "float32")
        self._lag_weights = backend.create_constant(lag_weights)
        self._is_linear = sum(layout.is_matrix for layout in layouts) == 1
        # A small sample's estimate is too noisy to multiply.
        fractions = np.array(self._segments.sizes, "float32") / SAMPLE_SIZE
        multipliers = np.maximum(LINEAR_DISTANCE * np.sqrt(fractions), 1)
        self._linear_multipliers = backend.create_constant(multipliers)

        normalized_size = sum(x.size for x in layouts if x.is_normalized)
        initial = INITIAL_DISTANCE
        if self._is_linear:
            initial = LINEAR_DISTANCE
        elif 2 * normalized_size > sum(x.size for x in layouts):
            initial = NORMALIZED_DISTANCE
        count, shape = len(layouts), self._segments.padded_shape
        self._shared_distance = add_variable("distance", initial)
        self._distances = add_variable("distances", np.full(count, initial))
        self._sample_moments = add_variable("sample_moments", np.zeros(shape))
        self._sample_buffers = add_variable("sample_buffers", np.zeros(shape))
        # The first axis holds the long sums and the short sums.
        self._numerators = add_variable("numerators", np.zeros((2, count)))
        self._gradient_sums = add_variable("gradient_sums", np.zeros((2, *shape)))
        self._displacements = add_variable("displacements", np.zeros((2, *shape)))

    def compute_growth(self, step_count: Tensor) -> Tensor:
        """Returns each variable's fraction of its full radius."""
        decay_steps = DECAY_STEPS * backend.minimum(
            backend.read(self._shared_distance), 1.0
        )
        progress = backend.cast(step_count, "float32") / decay_steps
        return backend.read(self._distances) * (1 + progress) ** -DECAY_POWER

    def clip_samples(
        self, samples: dict[int, Tensor], ema_length: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the padded samples without spikes, and each variable's factor.

        The factor, at most 1, applies to squares. A missing sample counts as zeros.
        """
        moments, segments = backend.read(self._sample_moments), self._segments
        joined = concatenate_segments(samples, segments.sizes, self._zeros)
        gradient = segments.pad(joined)
        limits = SPIKE_LIMIT * ema_length * backend.reduce_sum(moments, 1)
        ratios = limits / (backend.reduce_sum(gradient * gradient, 1) + EPSILON)
        factors = backend.where(limits > 0, backend.minimum(ratios, 1.0), 1.0)
        return gradient * backend.sqrt(factors)[:, None], factors

    def update_distances(
        self,
        gradient: Tensor,
        unit_radii: Tensor,
        weight_scales: Tensor,
        learning_rate: Tensor,
        step_sizes: Tensor,
        minimum_ratios: Tensor,
        ema_length: Tensor,
    ) -> None:
        """Updates the distances from the gradient that `clip_samples` returned.

        Per variable, `step_sizes` is in radii, and `minimum_ratios` is the lowest
        distance as a multiple of the shared one.
        """
        radii = backend.gather(unit_radii, self._last_unit_indices) * weight_scales
        distances, moments = map(backend.read, (self._distances, self._sample_moments))
        moments = moments + (gradient * gradient - moments) / ema_length
        direction = gradient * backend.rsqrt(moments + EPSILON)
        lag = (backend.read(self._sample_buffers) - direction) * self._momenta
        buffers, direction = direction + lag, direction + self._lag_weights * lag
        # A variable whose radius is 0 has no displacement.
        update = direction * (step_sizes * backend.sign(radii))[:, None]

        decays, displacements = self._decays, backend.read(self._displacements)
        weighted = gradient * (learning_rate * distances * distances)[:, None]
        numerators = decays * backend.read(self._numerators)
        numerators += backend.reduce_sum(weighted * displacements, 2)
        sums = decays[:, :, None] * backend.read(self._gradient_sums) + weighted
        denominators = backend.reduce_sum(abs(sums), 2)

        weights = self._sample_weights * radii / (distances * distances)
        pooled = POOLED_MULTIPLIER * backend.reduce_sum(weights * numerators[0], 0)
        pooled /= backend.reduce_sum(weights * denominators[0], 0) + EPSILON
        shared = backend.read(self._shared_distance)
        shared = backend.maximum(shared, backend.minimum(pooled, 1.0))
        own = numerators[1] / (denominators[1] + EPSILON)
        if self._is_linear:
            own = self._linear_multipliers * own
        else:
            divided = backend.maximum(own, pooled) / ESTIMATE_DIVISOR
            own = backend.maximum(backend.minimum(own, OWN_THRESHOLD), divided)
        own = backend.maximum(OWN_DECAY * distances, backend.minimum(own, MAX_DISTANCE))

        backend.write(self._shared_distance, shared)
        backend.write(self._distances, backend.maximum(own, shared * minimum_ratios))
        backend.write(self._sample_moments, moments)
        backend.write(self._sample_buffers, buffers)
        backend.write(self._numerators, numerators)
        backend.write(self._gradient_sums, sums)
        backend.write(self._displacements, decays[:, :, None] * displacements + update)
