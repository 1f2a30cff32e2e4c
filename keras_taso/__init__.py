"""The TASO learning rate schedule and the GOD optimizer for Keras 3."""

from keras_taso.god.callback import GODCallback
from keras_taso.god.optimizer import GOD
from keras_taso.range_test.finder import RangeTest, find_learning_rate
from keras_taso.taso.callback import TASOCallback
from keras_taso.taso.schedule import TASO

__all__ = [
    "GOD",
    "TASO",
    "GODCallback",
    "RangeTest",
    "TASOCallback",
    "find_learning_rate",
]
