import pytest

from gsgd_optax.training import fit as fit_module


@pytest.fixture
def in_place(monkeypatch):
    """Train every model as a large one: with a donated state, and one dispatch for each step."""
    monkeypatch.setattr(fit_module, "IN_PLACE_BYTES", 0)


@pytest.fixture(params=["small", "large"])
def any_model_size(request):
    if request.param == "large":
        request.getfixturevalue("in_place")
