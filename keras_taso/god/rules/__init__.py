"""The rules, by the name that `GOD(rule=...)` takes."""

from keras_taso.god.rules.base import Rule
from keras_taso.god.rules.scaled import ScaledRule
from keras_taso.god.rules.sign import SignRule
from keras_taso.god.rules.whitened import WhitenedRule

RULES: dict[str, type[Rule]] = {
    "sign": SignRule,
    "scaled": ScaledRule,
    "whitened": WhitenedRule,
}
