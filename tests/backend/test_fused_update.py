"""The fused update against the plain one, on a GPU or in Triton's interpreter.

Triton selects its interpreter on import. So without a GPU, one test runs the tests of
the kernels in a process with `TRITON_INTERPRET=1`.
"""

import os
import warnings
from collections import defaultdict

import keras
import numpy as np
import pytest

from keras_taso import GOD, TASO, TASOCallback
from tests.support import (
    assert_arrays_equal,
    compile_model,
    fit_model,
    get_state,
    get_values,
    requires_backend,
    start_python,
    wait_for_process,
)

pytestmark = requires_backend("torch")
if keras.backend.backend() != "torch":
    pytest.skip("needs torch", allow_module_level=True)
pytest.importorskip("triton")

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from keras_taso._backend import backend  # noqa: E402
from keras_taso._backend.torch import (  # noqa: E402
    dispatch,
    fused_kernels,
    fused_update,
    gradient_release,
    step_graph,
    tiled_update,
)
from keras_taso._backend.update_spec import Layout, UpdateSpec  # noqa: E402

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_GPU = torch.cuda.is_available() and not IS_INTERPRETED
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
runs_kernels = pytest.mark.skipif(
    not (HAS_GPU or IS_INTERPRETED), reason="needs a GPU or TRITON_INTERPRET=1"
)
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
DTYPES = "float32", "bfloat16", "float16"


@pytest.fixture(autouse=True)
def reject_fallbacks():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "GOD")
        yield


@pytest.mark.skipif(HAS_GPU or IS_INTERPRETED, reason="the tests run in this process")
def test_kernels_in_the_interpreter():
    process = start_python("-m", "pytest", "-q", __file__, TRITON_INTERPRET="1")
    assert " passed" in wait_for_process(process)


@pytest.mark.skipif(IS_INTERPRETED, reason="needs Triton's compiler")
@pytest.mark.parametrize("capability", [90, 75], ids=["H100", "T4"])
def test_kernels_compile_with_wide_loads_and_no_atomics(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    def compile_kernel(kernel, *constants):
        types = {"table": "*i64", "work_start": "i32", "output": "*fp32"}
        signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
        names = [name for name in signature if name not in types]
        values = dict(zip(names, constants, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, values)
        target = GPUTarget("cuda", capability, 32)
        ptx = triton.compile(source, target, fused_update.LAUNCH_OPTIONS).asm["ptx"]
        assert "atom." not in ptx
        return ptx

    update = fused_kernels.update_tiles
    ptx = compile_kernel(update, "bfloat16", "bfloat16", False, False, True, 32, 128)
    assert "ld.global.v4.b32" in ptx
    assert "st.global.v4.b32" in ptx
    assert "st.global.b16" not in ptx
    compile_kernel(update, "float16", "float32", True, True, False, 1, 1024)
    compile_kernel(fused_kernels.compute_statistics, "bfloat16")


def create_tensor(rng, shape, dtype, is_regular=True):
    """Returns random values. Unless `is_regular`, it draws an offset and strides."""
    values = torch.tensor(rng.normal(size=shape)).to(DEVICE, getattr(torch, dtype))
    if is_regular:
        return values
    order, step = np.arange(len(shape)), int(rng.integers(1, 3))
    if rng.random() < 0.5:
        order = rng.permutation(order)
    storage = values.new_zeros(step * values.numel() + 1)[1::step]
    view = storage.view([shape[axis] for axis in order])
    return view.permute(np.argsort(order).tolist()).copy_(values)


def create_variable(tensor, name="kernel"):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return keras.Variable(torch.nn.Parameter(tensor), dtype=dtype, name=name)


def assert_close(actual, expected):
    """A 16-bit weight may round differently where a float32 differs in its last bit."""
    if expected is not None and expected.element_size() == 2:
        assert (actual != expected).sum() <= 1 + expected.numel() // 500
        torch.testing.assert_close(actual, expected)
    else:
        torch.testing.assert_close(
            actual, expected, rtol=1e-5, atol=1e-6, equal_nan=True
        )


@pytest.fixture
def compared_specs(monkeypatch):
    """Compares each fused update with a plain update of copies, and lists the specs."""
    assert dispatch.has_kernels(DEVICE)
    apply_fused, all_specs = fused_update.apply_updates, []

    def copy_variables(spec):
        copies = [backend.read(x).clone() for x in spec.get_variables()]
        fields = zip(("variable", "momentum_buffer"), copies, strict=False)
        return spec._replace(**dict(fields))

    def apply_both(specs):
        copies = list(map(copy_variables, specs))
        expected, actual = tiled_update.apply_updates(copies), apply_fused(specs)
        for spec, copy, *statistics in zip(
            specs, copies, actual, expected, strict=True
        ):
            values = map(backend.read, spec.get_variables())
            for pair in zip(values, copy.get_variables(), strict=True):
                assert_close(*pair)
            for pair in zip(*statistics, strict=True):
                assert_close(*pair)
        all_specs.extend(specs)
        return actual

    monkeypatch.setattr(fused_update, "apply_updates", apply_both)
    monkeypatch.setattr(step_graph, "supports_graphs", lambda _: False)
    return all_specs


def draw_shape(rng):
    lengths = rng.choice([1, 3, 8, 16, 17, 40, 136, 300], rng.integers(1, 5))
    return tuple(lengths.tolist()) if lengths.prod() < 12_000 else draw_shape(rng)


@runs_kernels
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_strides_and_dtypes_match_the_plain_update(
    seed, compared_specs, monkeypatch
):
    rng = np.random.default_rng(seed)
    shapes = [(), (70, 24), (24, 3, 8), *(draw_shape(rng) for _ in range(4))]
    names = ["scalar", "embeddings", "kernel", "bias", "kernel", "kernel", "kernel"]
    variables = [
        create_variable(create_tensor(rng, shape, rng.choice(DTYPES), seed % 2), name)
        for shape, name in zip(shapes, names, strict=True)
    ]
    units_first = [False] * 5 + [True] * 2
    monkeypatch.setattr(backend, "find_torch_variables", lambda _: units_first)
    optimizer = GOD(
        momentum=("auto", 0, 0.5, 0)[seed],
        weight_decay=0.1 * (seed // 2),
        initial_radius="auto" if seed else 0.1,
    )
    for _ in range(2):
        gradients = [
            create_tensor(rng, shape, rng.choice(DTYPES), rng.random() < 0.6)
            for shape in shapes
        ]
        optimizer.apply(gradients, variables)
    assert len(compared_specs) == 2 * len(shapes)


@runs_kernels
def test_a_long_axis_and_a_broadcast_gradient_match_the_plain_update(compared_specs):
    rng = np.random.default_rng(0)
    variable = create_variable(create_tensor(rng, (17_000,), "float32"))
    GOD().apply([create_tensor(rng, (), "float32").expand(17_000)], [variable])
    assert len(compared_specs) == 1


@runs_kernels
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_gradient_reaches_its_weight(dtype):
    variable = keras.Variable("ones", (8,), dtype)
    gradient = torch.tensor([np.nan, np.inf, 0, 0, 0, 0, 0, 0], device=DEVICE)
    GOD().apply([gradient], [variable])
    assert variable.value.isfinite().tolist() == [False] + [True] * 7
    assert (variable.value[2:] == 1).all()


@runs_kernels
@pytest.mark.parametrize(
    ("dtype", "arguments", "fused_count"),
    [
        ("float32", {"rule": "sign"}, 0),
        ("float32", {"dither": True}, 0),
        ("float64", {}, 0),
        ("float32", {"rule": "whitened"}, 1),
    ],
)
def test_other_specs_take_the_plain_path(dtype, arguments, fused_count, compared_specs):
    variables = [keras.Variable("zeros", shape, dtype) for shape in [(20, 20), (20,)]]
    GOD(**arguments).apply([torch.ones_like(x.value) for x in variables], variables)
    assert len(compared_specs) == fused_count
    assert all(x.value.any() for x in variables)


@runs_kernels
def test_autograd_rejects_a_graph_that_saved_the_old_weights():
    variable = keras.Variable("ones", (3,))
    loss = (variable.value * variable.value).sum()
    GOD().apply([torch.ones_like(variable.value)], [variable])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@runs_kernels
def test_a_failed_self_check_warns_and_selects_the_plain_path(monkeypatch):
    monkeypatch.setattr(fused_update.FusedUpdate, "update_weights", lambda _: None)
    with pytest.warns(UserWarning, match="failed its self-check"):
        assert not dispatch.has_kernels.__wrapped__(DEVICE)


@runs_kernels
def test_gradients_are_released_in_buckets(compared_specs, monkeypatch):
    monkeypatch.setattr(gradient_release, "MAX_BUCKET_BYTES", 100)
    apply_updates, bucket_bytes, states = fused_update.apply_updates, [], []

    def record_bucket(specs):
        bucket_bytes.append([spec.gradient.nbytes for spec in specs])
        return apply_updates(specs)

    monkeypatch.setattr(fused_update, "apply_updates", record_bucket)
    for update_in_backward in (False, True):
        keras.utils.set_random_seed(0)
        model = compile_model(GOD(update_in_backward=update_in_backward))
        fit_model(model, [], epochs=1, batch_size=32)
        states.append(get_state(model))
    assert_arrays_equal(*states)
    assert list(map(sorted, bucket_bytes[2:])) == [[4, 32, 32], [128]] * 2


class OperationRecorder(TorchDispatchMode):
    """Records the operations that compute something, and can repeat them in place."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, result in self.calls:
            result.copy_(function(*args, **kwargs))


@pytest.fixture
def replay_log(monkeypatch):
    """Logs whether each step was replayed. Without a GPU, it emulates CUDA graphs."""
    run_step, log = step_graph.StepGraph.run_step, []

    def log_step(*args):
        log.append(run_step(*args))
        return log[-1]

    def capture_graph(function):
        if function.__name__ == "finish_step":
            # A capture assigns nothing.
            return function, None
        with OperationRecorder() as recorder:
            return recorder.replay, function()

    assert dispatch.has_kernels(DEVICE)
    monkeypatch.setattr(step_graph.StepGraph, "run_step", log_step)
    if not HAS_GPU:
        monkeypatch.setattr(step_graph, "supports_graphs", lambda _: True)
        monkeypatch.setattr(step_graph, "capture_graph", capture_graph)
        monkeypatch.setattr(step_graph, "run_concurrently", lambda a, b: (a(), b()))
        monkeypatch.setattr(backend, "to_scalar_if_on_host", lambda x: x)
    assert step_graph.check_replay(GOD)
    log.clear()
    return log


@runs_kernels
def test_the_self_check_rejects_a_replay_that_differs(replay_log, monkeypatch):
    monkeypatch.setattr(step_graph._CapturedStep, "replay", lambda *_: True)
    with pytest.warns(UserWarning, match="CUDA graph failed its self-check"):
        assert not step_graph.check_replay.__wrapped__(GOD)


@runs_kernels
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer, *_: setattr(optimizer, "weight_decay", 0.5),
        lambda optimizer, *_: optimizer.iterations.assign(0),
        lambda _, weights, __: setattr(weights[0].value, "data", weights[0].value * 2),
        lambda *args: args[2].__setitem__(0, args[2][0].T.contiguous().T),
        lambda *args: args[2].__setitem__(0, None),
    ],
    ids=["weight_decay", "iterations", "address", "strides", "no_gradient"],
)
def test_replayed_steps_equal_eager_steps(change, replay_log, monkeypatch):
    def train():
        rng, shapes = np.random.default_rng(0), {"embeddings": (40, 24), "bias": (8,)}
        variables = [
            create_variable(create_tensor(rng, shape, "bfloat16"), name)
            for name, shape in shapes.items()
        ]
        optimizer = GOD(TASO.late(1.0, total_steps=9), seed=0)
        # All are alive at once, so that their addresses differ.
        steps = [
            [create_tensor(rng, x.shape, x.dtype) for x in variables] for _ in range(5)
        ]
        for index, gradients in enumerate(steps):
            if index == 4:
                change(optimizer, variables, gradients)
            optimizer.apply(gradients, variables)
        return get_values([*variables, *optimizer.variables])

    replayed = train()
    assert sum(replay_log) == 2
    monkeypatch.setattr(step_graph, "supports_graphs", lambda _: False)
    assert_arrays_equal(replayed, train())


def count_launches(monkeypatch, depth):
    """Counts the operations and launches of an eager step, and of a replayed step."""
    shapes = [(24, 24), (24,), (24, 96), (96, 24)] * depth
    variables = [keras.Variable("ones", shape, "bfloat16") for shape in shapes]
    gradients, launches = [torch.ones_like(x.value) for x in variables], []
    optimizer = GOD(TASO.late(1.0, total_steps=9), weight_decay=0.1)

    def record_launch(*args, **_):
        launches.append(args)

    def count_step():
        launches.clear()
        with OperationRecorder() as recorder:
            optimizer.apply(gradients, variables)
        return len(recorder.calls) + len(launches)

    for name in ("update_tiles", "compute_statistics"):
        monkeypatch.setattr(fused_kernels, name, defaultdict(lambda: record_launch))
    optimizer.apply(gradients, variables)
    eager_count = count_step()
    optimizer.apply(gradients, variables)
    captured = optimizer._step_graph._captured
    captured._replay_start = captured._replay_end = record_launch
    return eager_count, count_step()


@runs_kernels
def test_launches_do_not_grow_with_the_model(replay_log, monkeypatch):
    eager_count, replayed_count = count_launches(monkeypatch, depth=1)
    assert count_launches(monkeypatch, depth=20) == (eager_count, replayed_count)
    assert replayed_count <= 100


@requires_gpu
@pytest.mark.parametrize("update_in_backward", [False, True])
def test_no_step_waits_for_the_gpu(update_in_backward):
    model = compile_model(GOD(TASO.late(1.0), update_in_backward=update_in_backward))
    fit_model(model, [TASOCallback()], epochs=1)
    optimizer = GOD(
        TASO.late(1.0, total_steps=9), update_in_backward=update_in_backward
    )
    optimizer.build(model.weights)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            model.zero_grad()
            loss = sum(x.value.square().sum() for x in model.weights)
            optimizer.scale_loss(loss).backward()
            optimizer.apply([x.value.grad for x in model.weights])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert int(optimizer.iterations) == 5


@pytest.mark.skipif(not IS_INTERPRETED, reason="a GPU runs the next test instead")
def test_the_last_tile_of_over_2_to_the_31_elements():
    # The operating system allocates only the pages that are touched.
    shape = 2**15 + 32, 2**16
    weights, gradient = (torch.empty(shape, dtype=torch.float16) for _ in range(2))
    weights[-33:], gradient[-33:] = 0, 1
    spec = UpdateSpec(
        weights,
        gradient,
        Layout(shape, "float16", row_rank=1),
        sparse_rows=None,
        radius=torch.ones(shape[1]),
        bound=2.0,
    )
    update = fused_update.FusedUpdate([spec])
    ((variant, work),) = update._tile_lists.items()
    update._table[fused_kernels.FIRST_TILE.value] = 1 - work.program_count
    work.program_count = 1
    update.update_weights()
    expected = torch.zeros_like(weights[-33:])
    expected[-variant.tile_rows :, -variant.tile_columns :] = -1
    assert torch.equal(weights[-33:], expected)


@requires_gpu
def test_a_variable_of_over_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of GPU memory")
    shape = 2**15 + 8, 2**16
    variable = create_variable(torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE))
    gradient = torch.ones_like(variable.value)
    gradient[-1] = -1
    GOD(initial_radius=0.5).apply([gradient], [variable])
    minima, maxima = variable.value.aminmax(dim=1)
    assert minima.tolist() == maxima.tolist() == [-0.5] * (shape[0] - 1) + [0.5]
