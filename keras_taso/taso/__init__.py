"""The TASO schedule, and the callback that fits it to a training run."""
