"""Picks the learning rate by a range test and the epochs by `patience`, and plots."""

from pathlib import Path

import keras
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_taso


def main():
    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(x / 16, y, random_state=0)
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    loss = "sparse_categorical_crossentropy"

    model.compile(keras.optimizers.SGD(momentum=0.9), loss)
    range_test = keras_taso.find_learning_rate(model, x, y)

    schedule = keras_taso.TASO(range_test.suggestion)
    model.compile(keras.optimizers.SGD(schedule, momentum=0.9), loss, metrics=["acc"])
    callback = keras_taso.TASOCallback(patience=5, time_limit=600)
    history = model.fit(
        x, y, validation_split=0.2, epochs=500, callbacks=[callback], verbose=0
    )
    _, accuracy = model.evaluate(test_x, test_y, verbose=0)
    print(
        f"Stopped after {len(history.epoch)} epochs, with test accuracy {accuracy:.1%}"
    )

    figure = Figure((10, 4), layout="constrained")
    range_test_ax, schedule_ax = figure.subplots(1, 2)
    range_test.plot(range_test_ax)
    schedule.plot(schedule_ax)
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/training_aware.png")


if __name__ == "__main__":
    main()
