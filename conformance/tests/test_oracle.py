"""The oracle agrees with the spec's examples and formulas, and the strategies reach everything."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from suite_helpers import SEEDED, SPEC, imports_of

from anyshard_conformance import oracle, strategies
from anyshard_conformance.content import WIDTHS, elements, fragile, stored_pieces
from anyshard_conformance.generate.kit import FLATTEN, bucket, mesh, on, rows
from anyshard_conformance.resources import SCHEMAS

EXAMPLES = [json.loads(text) for text in re.findall(r"```json example\n(.*?)```", SPEC, re.S)]


def test_only_the_adapter_imports_the_reference_implementation():
    package = Path(oracle.__file__).parent
    users = [file.name for file in package.rglob("*.py") if "anyshard" in imports_of(file)]
    assert users == ["reference.py"]
    assert imports_of(package / "oracle.py") == {"numpy"}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_worked_examples(example):
    grid = mesh(**example["axes"])
    for rank, expected in enumerate(example["views"]):
        if "buffer" in example:
            members = {
                name: (shape, on(grid, FLATTEN)) for name, shape in example["members"].items()
            }
            buffer = bucket(members)[0]["steps"][-1]["buffer"] | example["buffer"]
            which, held = oracle.flat_view(buffer, rank)
            held = held + 100 * which
        else:
            held = oracle.view(example["shape"], on(grid, *example["steps"]), rank)
        assert np.where(held < 0, None, held).tolist() == expected


def test_the_worked_region():
    region = {"intervals": [[[0, 2], [4, 6]], [[1, 3]]], "flat": [1, 6]}
    found = [divmod(number, 4) for number in oracle.region_view([6, 4], region)]
    assert found == [(0, 2), (1, 1), (1, 2), (4, 1), (4, 2)]


@pytest.mark.parametrize("rule", ["ceil", "balanced"])
@pytest.mark.parametrize("unit", [1, 2, 3])
def test_cuts_have_the_edges_of_the_spec_s_formulas(rule, unit):
    for length, k in np.ndindex(20, 7):
        k, units = k + 1, math.ceil(length / unit)
        steps = range(k + 1)
        if rule == "ceil":
            edges = [min(length, unit * i * math.ceil(units / k)) for i in steps]
        else:
            edges = [min(length, unit * (i * (units // k) + min(i, units % k))) for i in steps]
        for i in range(k):
            held = oracle.view([length], rows(k, rule=rule, unit=unit), i)
            assert held.tolist() == list(range(edges[i], edges[i + 1]))


def test_fragile_data_has_what_arithmetic_would_change():
    array = np.frombuffer(bytes.fromhex(fragile("float32", 5)), "<f4")
    assert np.signbit(array[0]) and array[0] == 0
    assert len({each.tobytes() for each in array[np.isnan(array)]}) == 3


def features_of(tensor, world_size):
    """Words for what a tensor exercises."""
    shape, layout = tensor["shape"], tensor["layout"]
    yield from (tensor["dtype"], tensor["role"], f"{len(shape)} dimensions", *tensor)
    yield "no elements" if 0 in shape else "elements"
    yield "more ranks than elements" if world_size > math.prod(shape) > 0 else "elements"
    yield f"{len(layout['mesh']['axes'])} axes" if "mesh" in layout else "regions"
    yield from layout.get("mesh", ())
    for step in layout.get("steps", []):
        yield from (f"{step['step']} {key}" for key in (*step, *step.get("buffer", ())))
        yield from (f"listed {key}" for key, value in step.items() if isinstance(value, list))
        yield str(step.get("rule"))
        yield "joined axes" if len(step.get("axis", [])) > 1 else "elements"
        yield "negative dim" if step.get("dim", 0) < 0 else "elements"


def test_each_element_is_stored_once_and_the_strategies_reach_the_whole_format():
    seen = set()

    @settings(SEEDED, derandomize=False, max_examples=300)
    @given(strategies.contents())
    def check(content):
        seen.update(content)
        for tensor in content["tensors"]:
            seen.update(features_of(tensor, content["world_size"]))
            pieces = [oracle.region_view(tensor["shape"], r) for _, r in stored_pieces(tensor)]
            stored = sorted(number for piece in pieces for number in piece.tolist())
            assert stored == list(range(len(elements(tensor))))

    # From the schema, so that a new step, option or member is missed here until it is drawn.
    defined = json.loads((SCHEMAS / "definitions.schema.json").read_text())["$defs"]
    assert set(WIDTHS) == set(defined["dtype"]["enum"])
    options = [step["properties"] for step in defined["step"]["oneOf"]]
    wanted = {
        *WIDTHS,
        *defined["role"]["enum"],
        *defined["tensor"]["properties"],
        *(f"{step['step']['const']} {key}" for step in options for key in step),
        *(f"member {key}" for key in defined["buffer"]["properties"]),
        *(f"{n} dimensions" for n in range(6)),
        *(f"{n} axes" for n in range(1, 5)),
        *("ceil", "balanced", "even", "listed rule", "listed sections", "ranks", "regions"),
        *("no elements", "more ranks than elements", "joined axes", "negative dim"),
        *("optimizers", "values", "rank_values"),
    }
    for number in range(10):
        seed(number)(check)()
        if wanted <= seen:
            break
    assert not wanted - seen


@settings(SEEDED, max_examples=100)
@given(st.data())
def test_a_view_without_its_padding_is_its_region(data):
    shape, grid = data.draw(strategies.shapes()), data.draw(strategies.meshes())
    layout = data.draw(strategies.layouts(shape, grid))
    for rank in oracle.ranks_of(grid):
        held, region = oracle.view(shape, layout, rank), oracle.region(shape, layout, rank)
        expected = [] if held is None else held[held >= 0].tolist()
        assert (oracle.region_view(shape, region).tolist() if region else []) == expected
