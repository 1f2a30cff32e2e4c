"""A choice of variables that a config can hold, for radii and for weight decay."""

import itertools
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from keras_taso._backend import Variable
from keras_taso._utils.validation import build_argument_error


def get_path(variable: Variable) -> str:
    return str(getattr(variable, "path", variable.name))


@dataclass(frozen=True)
class VariableSelection:
    """The arguments `var_list` and `var_names`, as `variables` and `patterns`.

    A config holds the variables' `paths`, and after `bind` also their `mask`, since
    layers without a given name get other paths each time that a model is created.
    """

    paths: Sequence[str] = ()
    patterns: Sequence[str] = ()
    variables: Sequence[Variable] | None = field(default=None, repr=False)
    mask: Sequence[bool] = ()

    @classmethod
    def from_arguments(cls, var_list: Any, var_names: Any) -> Self:
        variables = [] if var_list is None else var_list
        variables = [variables] if hasattr(variables, "assign") else list(variables)
        if not all(hasattr(variable, "assign") for variable in variables):
            raise build_argument_error("var_list", var_list, "a list of variables")
        patterns = [var_names] if isinstance(var_names, str) else list(var_names or ())
        try:
            re.compile("|".join(patterns))
        except re.error, TypeError:
            expected = "a list of regular expressions"
            raise build_argument_error("var_names", var_names, expected) from None
        return cls(list(map(get_path, variables)), patterns, variables)

    def matches_pattern(self, variable: Variable) -> bool:
        names = get_path(variable), variable.name
        return any(re.search(pattern, x) for pattern in self.patterns for x in names)

    def lists_variable(self, variable: Variable) -> bool:
        if self.variables is not None:
            return any(variable is listed for listed in self.variables)
        # Loading can add or drop the model's name at the start of a path.
        path = get_path(variable)
        return any(
            f"/{path}".endswith(f"/{saved}") or saved.endswith(f"/{path}")
            for saved in self.paths
        )

    def bind(self, variables: Sequence[Variable]) -> Self:
        """Finds the listed variables among those that an optimizer is built for."""
        mask = self.mask
        if len(mask) != len(variables):
            mask = list(map(self.lists_variable, variables))
            if self.paths and self.variables is None and not any(mask):
                message = f"No variable matches the saved exclusions {self.paths}."
                warnings.warn(message, stacklevel=2)
        listed = list(itertools.compress(variables, mask))
        return replace(self, variables=listed, mask=mask if self.paths else ())

    def get_config(self) -> dict[str, Any]:
        config = {"paths": list(self.paths), "patterns": list(self.patterns)}
        return config | ({"mask": self.mask} if self.mask else {})


@dataclass(frozen=True)
class RadiusScaling:
    """One call of `GOD.scale_radii`."""

    factor: float
    selection: VariableSelection

    def get_factors(self, variables: Sequence[Variable]) -> np.ndarray:
        """Returns `factor` for each selected variable, and 1 for the others."""
        selection = self.selection
        mask = [
            selection.matches_pattern(x) or selection.lists_variable(x)
            for x in variables
        ]
        if selection.variables is not None and not any(mask):
            raise ValueError(
                "`scale_radii` matches none of the trainable variables. Received: "
                f"var_list={selection.paths}, var_names={selection.patterns}"
            )
        return np.where(mask, self.factor, 1.0)
