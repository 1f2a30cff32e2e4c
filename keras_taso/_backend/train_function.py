"""Retraces a model's train function."""

import keras

from keras_taso._backend import backend


def retrace(model: keras.Model) -> None:
    """Makes a train function that shares no trace with an earlier one."""
    attributes = vars(model)
    original = attributes.get("train_step")
    attributes["train_step"] = backend.bypass_trace_cache(model.train_step)
    try:
        model.make_train_function(force=True)
    finally:
        del attributes["train_step"]
        if original:
            attributes["train_step"] = original
