import pytest
from synthetic_recipe import RECIPE, generate_samples

from mmcore import Recognizer
from mmcore.recognizer.recipes import RECIPES


@pytest.fixture
def create_recognizer(monkeypatch):
    """Return a function that creates an unfitted recognizer of the synthetic recipe."""
    monkeypatch.setitem(RECIPES, "synthetic", RECIPE)
    return lambda: Recognizer("synthetic")


@pytest.fixture
def family(create_recognizer):
    """A recognizer of the identities 0, 1 and 2, named "a", "b" and "c"."""
    return create_recognizer().fit({name: generate_samples(i) for i, name in enumerate("abc")})
