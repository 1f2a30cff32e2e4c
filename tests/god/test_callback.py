import keras
import numpy as np
import pytest

from keras_taso import GOD, GODCallback, TASOCallback
from tests.support import compile_model, fit_model, make_regression_data


def test_end_epoch_gets_the_training_loss_once_an_epoch():
    losses = []

    class RecordingGOD(GOD):
        def end_epoch(self, loss):
            if self._count_epoch_steps():
                losses.append(loss)
            super().end_epoch(loss)

    callback = GODCallback(monitor="val_loss")
    history = fit_model(
        compile_model(RecordingGOD()),
        [callback],
        validation_data=make_regression_data(8),
    )
    assert losses == history["loss"]


@pytest.mark.parametrize(("min_error", "epochs"), [(2, 3), (np.float32(1.9), 4)])
def test_stops_at_or_under_min_error(min_error, epochs):
    score = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(score=4 - epoch)
    )
    callback = GODCallback(monitor="score", min_error=min_error)
    assert (
        len(fit_model(compile_model(GOD()), [score, callback], epochs=9)["loss"])
        == epochs
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_only_the_sign_rule_warns_without_the_callback():
    fit_model(compile_model(GOD()), [], epochs=1)
    with pytest.warns(UserWarning, match="GODCallback"):
        fit_model(compile_model(GOD(rule="sign")), [], epochs=1)


def test_logs_radius_growth():
    model = compile_model(GOD())
    growth = fit_model(model, [GODCallback()], batch_size=32, epochs=9)["radius_growth"]
    assert 10 * growth[0] < growth[-1] == model.optimizer.radius_growth


@pytest.mark.filterwarnings("error:GOD trained without")
def test_interrupted_fit_gives_no_missing_callback_warning():
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    callbacks = [
        GODCallback(),
        keras.callbacks.LambdaCallback(on_train_batch_end=interrupt),
    ]
    with pytest.raises(KeyboardInterrupt):
        fit_model(compile_model(GOD(rule="sign")), callbacks)


def test_missing_optimizer_raises_before_the_first_step():
    model = compile_model("sgd")
    with pytest.raises(ValueError, match=r"keras_taso.GOD.*Found: \['SGD'\]"):
        fit_model(model, [GODCallback()])
    assert int(model.optimizer.iterations) == 0


def test_invalid_argument_error_names_the_argument():
    with pytest.raises(ValueError, match="Received: min_error=nan"):
        GODCallback(min_error=float("nan"))
    with pytest.raises(ValueError, match="Received: monitor='error'"):
        fit_model(compile_model(GOD()), [GODCallback(monitor="error", min_error=0)])


@pytest.mark.parametrize("kind", [GODCallback, TASOCallback])
def test_keras_2_model_raises(kind):
    with pytest.raises(ValueError, match="instead of `tf_keras`"):
        kind().set_model(object())
