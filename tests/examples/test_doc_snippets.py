"""The Python snippets in the README and the recipes."""

import re

import keras
import pytest

from tests.support import ROOT, requires_backend

pytestmark = requires_backend("tensorflow")


def extract_snippets(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md"])
def test_snippets_run_in_order(page):
    namespace = {}
    for snippet in extract_snippets(page):
        exec(snippet, namespace)
    assert isinstance(namespace["model"], keras.Model)
    assert int(namespace["model"].optimizer.iterations) > 0
