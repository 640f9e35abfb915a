"""Reading problem files."""

import contextlib
import re
from dataclasses import fields, is_dataclass

import pytest
from conftest import LAG
from hypothesis import given
from hypothesis import strategies as st

from tinydpc import ROOT
from tinydpc.errors import InputError
from tinydpc.problem import schema, settings

TABLES = [
    kind
    for kind in vars(settings).values()
    if is_dataclass(kind) and kind.__module__ == settings.__name__
]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("train.stesp = 3", "unknown key train.stesp; did you mean steps?"),
        ("[controler]\npreview = 3", "did you mean controller?"),
        ("inputs.u.limits = [2, 1]", "inputs.u.limits must be [low, high]"),
        ("inputs.u.limits = [0, inf]", "must be finite"),
        ("inputs.u.safe = 3", "must lie within"),
        ("inputs.u = { limits = [1, 2], safe = 0 }", "must lie within"),
        ("period = '10 ms'", "period must be a number"),
        ("period = nan", "period must be a number"),
        ("train.horizon = 5000", "between 2 and 2000"),
        ("train = { horizon = 2000, batch = 100000 }", "too large"),
        ("train.batch = 86000", "too large for 2 GB"),
        ("train.batch = 3000\ncontroller.preview = 100", "horizon of 250"),
        ("controller.hidden = [1000, 1000]", "at most"),
        ("controller.activation = 'elu'", "one of relu"),
        ("outputs.y.state = 'xx'", "did you mean x?"),
        ("outputs.z = { state = 'x', setpoints = [0, 1] }", "cannot hold 2 outputs"),
        ("inputs.'=cmd()' = { limits = [0, 1] }", "is not a name"),
        ("inputs.Y = { limits = [0, 1] }", "names that differ"),
        ("parameters.gain.spread = [-1, 2]", "positive factors"),
        ("inputs.v = {}", "inputs.v.limits is missing"),
        ("period 3", "line 2"),
    ],
)
def test_a_mistake_is_named(write_problem, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        write_problem(changes)


BLACK_BOX = "period = 1\ninputs.u.limits = [0, 1]\noutputs.y.setpoints = [0, 1]\n"


def test_a_problem_needs_no_equations(write_problem):
    p = write_problem("disturbances.d = { range = [0, 1], measured = true }", base=BLACK_BOX)
    assert (p.plant, p.linear, p.states, p.measured) == (None, None, {}, ["d"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("states.x = {}", "goes with [states]"),
        ("plant = 'plant.py'", "goes with [states]"),
        ("parameters.gain = 1", "[parameters]"),
        ("disturbances.d.range = [0, 1]", "a plant file that reads it as p.d"),
        (
            "states.x = {}\nlinear = { a = -1, b = 1, c = 1 }\n"
            "disturbances.d = { range = [0, 1], measured = true }",
            "a plant file that reads it as p.d",
        ),
    ],
)
def test_what_needs_equations_says_so(write_problem, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        write_problem(changes, base=BLACK_BOX)


def test_a_byte_order_mark_and_letter_case_change_nothing(write_problem):
    saved = "\ufeff" + LAG.replace("period", "Period").replace("limits", "LIMITS").replace(
        "\n", "\r\n"
    )
    assert write_problem(base=saved) == write_problem()


values = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=2)
    ),
    max_leaves=6,
)


@given(st.sampled_from([(kind, field.name) for kind in TABLES for field in fields(kind)]), values)
def test_any_value_is_either_taken_or_refused_by_name(place, value):
    kind, key = place
    with contextlib.suppress(InputError):
        assert isinstance(schema.fill(kind, {key: value}), kind)


def test_the_manual_describes_every_key():
    manual = (ROOT / "docs" / "problem.md").read_text()
    keys = {field.name for kind in TABLES for field in fields(kind)}
    assert {key for key in keys if not re.search(rf"`\[?{key}\b", manual)} == set()
