"""`update_in_backward`: updates each variable during torch's backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from keras_taso._backend.base import Tensor, Variable

# The fused update takes gradients in buckets of up to this many bytes, or one larger
# gradient. The plain update gains little from buckets, and takes each at once.
MAX_BUCKET_BYTES = 64 * 10**6


class _UpdatedParameter(torch.nn.Parameter):
    """A parameter's class from its update to the end of the pass. Reads raise."""

    task_id = None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        node = torch._C._current_autograd_node()
        is_in_pass = node and torch._C._current_graph_task_id() == cls.task_id
        if is_in_pass and torch.is_tensor(result) and "Accumulate" not in node.name():
            raise ValueError(
                "With `update_in_backward=True`, a weight was updated before the "
                "backward pass read it again. A rematerialized block or a custom "
                "gradient uses that weight without its gradient, as through "
                "`stop_gradient`. Move that use outside, or remove the argument."
            )
        return result


def _find_reentrant_checkpoints(loss: Tensor) -> set[Any]:
    visited, stack = set(), [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited.add(node)
            stack += [child for child, _ in node.next_functions]
    return {node for node in visited if "Checkpoint" in node.name()}


def _get_bucket_bytes(loss: Tensor) -> int:
    # Imported late, because it uses the backend that imports this module.
    from keras_taso._backend.torch.dispatch import can_launch

    return MAX_BUCKET_BYTES if can_launch(loss) else 0


class GradientRelease:
    """Consumes gradients as a backward pass through `loss` completes them.

    A weight that the pass may read again keeps its gradient, for the ordinary `apply`.

    Attributes:
        loss: A copy of the loss, so that a pass through the original updates nothing.
        step: The last result of `update(gradients_by_index, step)`, at first None.
        updated: The parameters that have been updated, by index.
        is_complete: Whether the backward pass ran to its end.
    """

    def __init__(
        self,
        loss: Tensor,
        variables: Sequence[Variable],
        update: Callable[[dict[int, Tensor], Any], Any],
    ) -> None:
        self.loss, self.step, self.is_complete = loss.clone(), None, False
        self.updated: dict[int, Tensor] = {}
        self._update, self._task_id = update, None
        self._bucket: dict[int, tuple[Tensor, Tensor]] = {}
        self._bucket_bytes, self._max_bucket_bytes = 0, _get_bucket_bytes(loss)
        self._hooks = [self.loss.register_hook(self._begin_pass)]
        self._hooks += [
            variable.value.register_post_accumulate_grad_hook(
                functools.partial(self._release_gradient, index)
            )
            for index, variable in enumerate(variables)
            if variable.value.requires_grad and not variable.overwrite_with_gradient
        ]
        # The graph does not show which weights a reentrant checkpoint uses.
        self._pending_checkpoints = pending = _find_reentrant_checkpoints(loss)
        for node in pending:
            self._hooks.append(
                node.register_hook(lambda *_, x=node: pending.discard(x))
            )

    def _begin_pass(self, _: Tensor) -> None:
        self._task_id = _UpdatedParameter.task_id = torch._C._current_graph_task_id()
        torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def _release_gradient(self, index: int, parameter: Tensor) -> None:
        is_own_pass = torch._C._current_graph_task_id() == self._task_id
        if not is_own_pass or self._pending_checkpoints:
            return
        # Besides the parameter and this object, an alias may use the storage: a
        # pending node holds one if it saved the weight through `stop_gradient`.
        storage = parameter.untyped_storage()
        if torch._C._storage_Use_Count(storage._cdata) > 2:
            return
        if self._bucket_bytes + parameter.nbytes > self._max_bucket_bytes:
            self._flush_bucket()
        self._bucket[index], parameter.grad = (parameter, parameter.grad), None
        self._bucket_bytes += parameter.nbytes
        if self._bucket_bytes >= self._max_bucket_bytes:
            self._flush_bucket()

    def _flush_bucket(self) -> None:
        bucket, self._bucket, self._bucket_bytes = self._bucket, {}, 0
        if not bucket:
            return
        gradients = {index: gradient for index, (_, gradient) in bucket.items()}
        with torch.no_grad():
            self.step = self._update(gradients, self.step)
        for index, (parameter, _) in bucket.items():
            self.updated[index] = parameter
            if type(parameter) is torch.nn.Parameter:
                parameter.__class__ = _UpdatedParameter

    def _end_pass(self) -> None:
        self._flush_bucket()
        self.is_complete = True
        self._restore_classes()

    def _restore_classes(self) -> None:
        for parameter in self.updated.values():
            if type(parameter) is _UpdatedParameter:
                parameter.__class__ = torch.nn.Parameter

    def close(self) -> None:
        self._bucket.clear()
        self._restore_classes()
        for hook in self._hooks:
            hook.remove()
