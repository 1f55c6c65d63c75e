"""Traced and inferred roles against those that each model's definition implies."""

import fnmatch
from pathlib import Path

import jax
import pytest
from flax import nnx

import gsgd_optax as gx
from gsgd_optax.core import trees
from gsgd_optax.matrix.roles import infer_roles
from tests.matrix.zoo import ZOO


def get_params(case):
    is_nnx = isinstance(case.params, nnx.Module)
    return nnx.state(case.params, nnx.Param) if is_nnx else case.params


def index_roles(case, roles=None):
    """path -> role as an optimizer receives it, for the array leaves."""
    params = get_params(case)
    pairs = zip(
        trees.index_by_path(params).items(),
        jax.tree.leaves(infer_roles(params, roles)),
        strict=True,
    )
    return {"/".join(path): role for (path, x), role in pairs if hasattr(x, "shape")}


@pytest.mark.parametrize("name", ZOO)
def test_traced_roles_match_the_definition(name):
    case = ZOO[name]()
    roles = index_roles(case, gx.trace_roles(case.loss, case.params, case.inputs))
    assert all(fnmatch.filter(roles, pattern) for pattern in case.expected)
    assert roles == {path: case.get_expected_role(path) for path in roles}
    assert {role.source for role in roles.values()} == {"traced"}


def test_the_manual_reports_how_many_inferred_roles_match():
    matches = [
        role == case.get_expected_role(path)
        for case in (make_case() for make_case in ZOO.values())
        for path, role in index_roles(case).items()
    ]
    manual = " ".join((Path(__file__).parents[2] / "docs/roles.md").read_text("utf-8").split())
    assert f"{len(ZOO)} models" in manual
    assert f"{sum(matches)} of the {len(matches)} leaves" in manual
