"""All knowledge of GOD's older saved formats.

Keras saves variables by position, and a weights-only file has no config. So a file's
format is the one whose sequence of shapes it matches.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_taso._backend import Variable, backend
from keras_taso._backend.reference import EPSILON
from keras_taso._backend.update_spec import SAMPLE_SIZE, Layout, Shape
from keras_taso._utils import validation
from keras_taso.god.layout import MIN_TABLE_ROWS
from keras_taso.god.rules.base import Rule
from keras_taso.god.second_moment import compute_table_moments
from keras_taso.god.segments import split_array
from keras_taso.god.step_size import INITIAL_DISTANCE

type Slots = dict[str, Variable]
type Shapes = dict[str, Shape]
type State = dict[str, np.ndarray]

FORMAT_2_MINOR_PRIOR = 0.03
_INITIAL_VALUES = {"weight_scales": 1, "minor_moments": 1}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("format_version") == 1:
        config = config | {"rule": "scaled" if config["dither"] else "sign"}
    return validation.strip_format_version(config)


def assign_if_compatible(
    variables: Sequence[Variable], values: Sequence[np.ndarray]
) -> bool:
    if [tuple(x.shape) for x in variables] != [x.shape for x in values]:
        return False
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return True


def list_formats(rule: Rule, slots: Slots) -> Iterator[Shapes]:
    """Yields the shapes, by name, of each kind of file that `rule` can load."""
    shapes = {name: tuple(slot.shape) for name, slot in slots.items()}
    yield shapes
    if rule.config.momentum == "auto":
        # The default was `momentum=0`, which a loaded config keeps.
        shapes = {k: x for k, x in shapes.items() if not k.startswith("momentum_")}
    yield shapes
    names = list(shapes)
    sign_shapes = {k: shapes[k] for k in names[: names.index("weight_scales") + 1]}
    yield sign_shapes | (_get_format_2_shapes(rule, slots) if "steps" in slots else {})
    yield sign_shapes
    # Format 1's units are on the last axis, even for a wrapped torch module.
    radii = {f"radius_{i}": x.shape[-1:] or (1,) for i, x in enumerate(rule.layouts)}
    costs = dict.fromkeys(["costs", "last_costs"], (sum(x[0] for x in radii.values()),))
    yield {k: x for k, x in sign_shapes.items() if k != "weight_scales"} | radii | costs


def parse_state(rule: Rule, slots: Slots, saved: Sequence[np.ndarray]) -> State | None:
    """Returns the saved arrays by name, or None if they are for another model."""
    for shapes in list_formats(rule, slots):
        if list(shapes.values()) == [x.shape for x in saved]:
            return dict(zip(shapes, saved, strict=True))
    return None


def infer_rule_name(rule: Rule, state: State) -> str | None:
    """Returns the rule that `rule="auto"` takes from a weights-only file, if any.

    In format 1 the default was the sign rule, or with `dither` the scaled rule.
    """
    return None if rule.config.dither or "steps" in state else "sign"


def restore_state(rule: Rule, slots: Slots, state: State, has_trained: bool) -> None:
    """Assigns all of `slots`. One that `state` cannot supply gets its initial value."""
    if "weight_scales" not in state:
        state = _migrate_format_1(rule, state, has_trained)
    if "steps" in slots and "steps" not in state:
        state = _migrate_sign_state(state, has_trained)
    elif "long_squares" in state:
        state = _migrate_format_2(rule, slots, state)
    for name, slot in slots.items():
        value = state.get(name, _INITIAL_VALUES.get(name, 0))
        slot.assign(np.broadcast_to(value, slot.shape).astype(slot.dtype))


def _migrate_format_1(rule: Rule, state: State, has_trained: bool) -> State:
    state = dict(state)
    for index, layout in enumerate(rule.layouts):
        name = f"radius_{index}"
        if layout.units_first:
            state[name] = np.asarray(state[name].mean())
            state["costs"] = state["last_costs"] = np.zeros(())
        if not has_trained:
            # These radii include the weight scales, which the first step measures.
            state[name] = backend.to_numpy(rule.radii[index])
    return state


def _migrate_sign_state(state: State, has_trained: bool) -> State:
    # The scaled rule averages scaled gradients, whose rms is under 1.
    buffers = {
        name: x / (3 * np.linalg.norm(x) / max(x.size, 1) ** 0.5 or 1)
        for name, x in state.items()
        if name.startswith("momentum_")
    }
    distance = np.array(1.0 if has_trained else INITIAL_DISTANCE)
    return state | buffers | {"distance": distance, "distances": distance}


def _get_format_2_layouts(rule: Rule) -> list[Layout]:
    layouts = []
    for variable, new in zip(rule.variables, rule.layouts, strict=True):
        shape, rank = new.shape, new.rank
        is_split_first = new.units_first or (rank == 3 and shape[0] > shape[2])
        is_embedding = "embedding" in variable.name.rsplit("/")[-1]
        is_table = rank == 2 and (is_embedding or shape[0] >= MIN_TABLE_ROWS)
        row_rank = 1 if is_split_first else max(rank - 1, 0)
        old = Layout(shape, new.dtype, row_rank, is_table=is_table)
        if is_table:
            old.major_axis = 0
            old.minor_moment_size = shape[1] if shape[1] > 1 and shape[0] else 0
        old.sample_size = min(shape[0] if is_table else old.size, old.size, SAMPLE_SIZE)
        layouts.append(old)
    return layouts


def _get_format_2_shapes(rule: Rule, slots: Slots) -> Shapes:
    layouts = _get_format_2_layouts(rule)
    shapes: Shapes = {
        "steps": (),
        "long_squares": (sum(x.major_moment_size for x in layouts),),
        "short_squares": (sum(x.minor_moment_size for x in layouts),),
    }
    for index, layout in enumerate(layouts):
        if layout.is_table:
            names = f"row_squares_{index}", f"row_steps_{index}"
            shapes |= dict.fromkeys(names, layout.shape[:1])
    if "distance" in slots:
        sums, size = ("direction", "travelled"), sum(x.sample_size for x in layouts)
        shapes |= {"distance": (), "agreement": ()}
        shapes |= dict.fromkeys([*sums, "sample_squares"], (size,))
    return shapes


def _migrate_format_2(rule: Rule, slots: Slots, state: State) -> State:
    """Converts the moments to format 3's layouts, and resets the distance's sums."""
    layouts, majors, minors = _get_format_2_layouts(rule), [], []
    major_sizes = [x.major_moment_size for x in layouts]
    minor_sizes = [x.minor_moment_size for x in layouts]
    old_majors = split_array(state["long_squares"], major_sizes)
    old_minors = split_array(state["short_squares"], minor_sizes)
    for index, (old, new) in enumerate(zip(layouts, rule.layouts, strict=True)):
        major, minor = old_majors[index], old_minors[index] + FORMAT_2_MINOR_PRIOR
        minor = minor / minor.mean() if minor.size else np.ones(1, "float32")
        if old.is_table:
            sums, last_steps = (state[f"row_{x}_{index}"] for x in ("squares", "steps"))
            major = compute_table_moments(sums, last_steps, int(state["steps"]))
        if not new.size:
            major, minor = (np.ones(x) for x in new.swap_if_wide(*new.matrix_shape))
        elif (old.matrix_shape, old.major_axis) != (new.matrix_shape, new.major_axis):
            moments = np.outer(*old.swap_if_wide(major.astype("float32"), minor))
            moments = moments.reshape(new.matrix_shape) + EPSILON
            major, minor = new.swap_if_wide(moments.mean(1), moments.mean(0))
            minor = minor / minor.mean()
        majors.append(major[: new.major_moment_size])
        minors.append(minor[: new.minor_moment_size])
    state = state | {
        "major_moments": np.concatenate(majors),
        "minor_moments": np.concatenate(minors),
    }
    if "distance" in slots:
        state["distances"] = state["distance"]
        state["distance"] = np.minimum(state["distance"], 1)
        # Format 2 sampled other elements, so each variable keeps only their mean.
        sizes = [x.sample_size for x in layouts]
        state["sample_moments"] = np.zeros(slots["sample_moments"].shape)
        for index, squares in enumerate(split_array(state["sample_squares"], sizes)):
            row = state["sample_moments"][index, : rule.layouts[index].sample_size]
            row[:] = squares.sum() / max(squares.size, 1)
    return state


def get_checkpoint_attributes(rule: Rule, slots: Slots) -> dict[str, Any]:
    """Returns the attributes by whose names `tf.train.Checkpoint` saves `slots`."""
    names = list(slots)
    return {
        "_radii": rule.radii,
        "_means": list(rule.momentum_buffers.values()),
        "_costs": rule.costs,
        "_last_costs": rule.last_costs,
        "_added_in_format_2": [rule.weight_scales],
        "_added_in_format_3": [
            slots[name] for name in names[names.index("weight_scales") + 1 :]
        ],
    }
