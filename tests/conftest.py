import os

import keras
import pytest
from hypothesis import settings

os.environ["MPLBACKEND"] = "agg"
# The models are tiny, so optimizing their machine code would take most of the time.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    keras.config.set_floatx("float32")
    keras.utils.clear_session(free_memory=False)
