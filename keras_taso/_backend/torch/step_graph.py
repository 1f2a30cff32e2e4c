"""Replays a whole fused step as two CUDA graphs.

Issuing a rule's small operations takes the host several times as long as a GPU needs to
update 100 M weights. A replay runs the same operations on the same addresses, so it
restates nothing. Only the learning rate and the gradients' addresses are copied in.
"""

import contextlib
import functools
import gc
import operator
import warnings
from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_taso._backend import Tensor, backend
from keras_taso._backend.base import BuildUpdates, FinalizeStep
from keras_taso._backend.torch import dispatch

_get_attributes = operator.attrgetter("shape", "dtype", "device", "__class__")


def supports_graphs(x: Tensor) -> bool:
    return bool(x.is_cuda) and dispatch.can_launch(x)


@functools.cache
def _get_streams(device_index: int) -> tuple[Any, Any]:
    """Returns a stream of high priority for the capture, and one for a side branch."""
    return torch.cuda.Stream(device_index, -1), torch.cuda.Stream(device_index)


def capture_graph[T](function: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """Returns a function that replays `function`, and the result that it refills.

    Unlike `torch.cuda.graph`, this does not wait for the device.
    """
    graph, (stream, _) = (
        torch.cuda.CUDAGraph(),
        _get_streams(torch.cuda.current_device()),
    )
    with torch.cuda.stream(stream), contextlib.ExitStack() as stack:
        # Collecting another graph would invalidate the capture.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        return graph.replay, function()


def run_concurrently(main: Callable[[], None], side: Callable[[], None]) -> None:
    main_stream, side_stream = _get_streams(torch.cuda.current_device())
    side_stream.wait_stream(main_stream)
    try:
        with torch.cuda.stream(side_stream):
            side()
        main()
    finally:
        main_stream.wait_stream(side_stream)


def _get_addresses(tensors: Any) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


class _CapturedStep:
    def __init__(
        self, learning_rate: Tensor, build_updates: BuildUpdates, finalize: FinalizeStep
    ) -> None:
        self._learning_rate = rate = learning_rate.clone()
        self._replay_start, (step, specs) = capture_graph(lambda: build_updates(rate))
        self._update = update = dispatch.import_fused_update().FusedUpdate(specs)

        def finish_step() -> None:
            update.compute_statistics()
            # The weights' update reads no state that `finalize` writes.
            run_concurrently(
                lambda: finalize(step, update.statistics), update.update_weights
            )

        self._replay_end, _ = capture_graph(finish_step)
        # The second graph reads the tensors of `step`.
        self._step, self._first_variable = step, specs[0].variable
        self._addresses = _get_addresses(update.assigned_tensors)

    def replay(self, gradients: list[Tensor], learning_rate: Tensor) -> bool:
        update = self._update
        if not (
            # A `StatelessScope` substitutes other tensors.
            backend.read(self._first_variable) is update.assigned_tensors[0]
            and _get_addresses(update.assigned_tensors) == self._addresses
            and update.replace_gradients(_get_addresses(gradients))
        ):
            return False
        self._learning_rate.copy_(learning_rate)
        self._replay_start()
        self._replay_end()
        update.mark_assigned()
        return True


class StepGraph:
    """Captures a step once steps repeat, and replays it until one differs."""

    def __init__(self, optimizer_class: Any = None) -> None:
        """The first capture in a process checks itself on an `optimizer_class`."""
        self._optimizer_class = optimizer_class
        self._captured: _CapturedStep | None = None
        self._signature: Any = None
        self._repeat_count, self._required_count = 0, 1
        self._is_enabled = True

    def run_step(
        self,
        settings: Any,
        gradients: list[Tensor],
        learning_rate: Tensor,
        build_updates: BuildUpdates,
        finalize: FinalizeStep,
    ) -> bool:
        """Takes the step and returns True, or else changes no variable.

        Args:
            settings: All the Python values that the two functions depend on.
            gradients: Those of the specs that `build_updates` returns.
            learning_rate: The argument for `build_updates`.
            build_updates: Assigns no variable.
            finalize: Takes `build_updates`'s step, and the specs' statistics.
        """
        if not (self._is_enabled and gradients and supports_graphs(gradients[0])):
            return False
        signature = (
            settings,
            list(map(_get_attributes, gradients)),
            list(map(torch.Tensor.stride, gradients)),
        )
        if signature == self._signature:
            self._repeat_count += 1
            if not self._captured and self._repeat_count >= self._required_count:
                with torch.cuda.device_of(gradients[0]):
                    self._capture(learning_rate, build_updates, finalize)
            if not self._captured:
                return False
            if self._captured.replay(gradients, learning_rate):
                return True
        self._captured, self._signature, self._repeat_count = None, signature, 0
        return False

    def _capture(
        self, learning_rate: Tensor, build_updates: BuildUpdates, finalize: FinalizeStep
    ) -> None:
        # The backoff bounds the time that captures take if steps keep changing.
        self._required_count *= 2
        _, specs = build_updates(learning_rate)
        self._is_enabled = all(map(dispatch.is_fusable, specs)) and (
            self._optimizer_class is None or check_replay(self._optimizer_class)
        )
        if not self._is_enabled:
            return
        try:
            self._captured = _CapturedStep(learning_rate, build_updates, finalize)
        except RuntimeError as error:
            self._is_enabled = False
            warnings.warn(
                "GOD could not capture its step as a CUDA graph, so it issues each "
                f"operation separately. The error was: {error!r}",
                stacklevel=2,
            )


@functools.cache
def check_replay(optimizer_class: Any) -> bool:
    """Whether replayed steps of a small model equal eager ones. If not, it warns."""

    def train(graph: StepGraph | None) -> Tensor:
        shapes = {"embeddings": (40, 24), "kernel": (24, 40), "bias": (40,)}
        variables = [keras.Variable("ones", x, name=k) for k, x in shapes.items()]
        optimizer = optimizer_class(seed=0)
        optimizer.build(variables)
        optimizer._step_graph = graph
        for step in range(5):
            gradients = [keras.random.normal(x, 1, seed=step) for x in shapes.values()]
            optimizer.apply(gradients, variables)
        state = [*variables, *optimizer.variables]
        return torch.cat([x.value.flatten().float() for x in state])

    graph = StepGraph()
    if torch.allclose(train(graph), train(None), rtol=1e-5, atol=0):
        # A capture that failed has warned already.
        return graph._is_enabled
    warnings.warn(
        "GOD's CUDA graph failed its self-check, so GOD takes each step eagerly.",
        stacklevel=2,
    )
    return False
