"""`data.template_kwargs` takes a mapping, whose values are typed as in JSON."""

import json
from datetime import date
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from finetune.config import apply_overrides, load_config, to_yaml, with_values
from finetune.utils.errors import InputError

KEY = "data.template_kwargs"
MINIMAL = "model:\n  name: m\ndata:\n  train: d.jsonl\n"
REQUIRED = {"model.name": "m", "data.train": "d"}


def load(text, *overrides, values=None):
    Path("c.yaml").write_text(text)
    return load_config("c.yaml", overrides, values=values)


def assert_template_kwargs(config, expected):
    """Compare as JSON, in which 1 is not true and not 1.0."""
    actual = config.data.template_kwargs
    assert json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("false", False), ("True", True), ("null", None), ("no", "no"), ("on", "on")],
        *[("3", 3), ("-0.5", -0.5), ("1e-5", 1e-5), ("007", "007"), ("1:30", "1:30")],
        *[("'false'", "false"), ('"3"', "3"), ("2026-01-02", "2026-01-02"), ("1e999", "1e999")],
        ("[1, {a: [no, false]}]", [1, {"a": ["no", False]}]),
    ],
)
def test_a_value_has_its_json_type_wherever_it_is_given(text, value):
    for config in (
        load(MINIMAL + f"  template_kwargs:\n    x: {text}\n"),
        load(MINIMAL + f"{KEY}.x: {text}\n"),
        load(MINIMAL, f"{KEY}={{x: {text}}}"),
        load(MINIMAL, f"{KEY}={json.dumps({'x': value})}"),
        load(MINIMAL, f"{KEY}.x={text}"),
        load(MINIMAL, values={f"{KEY}.x": value}),
    ):
        assert_template_kwargs(config, {"x": value})


def test_an_entry_is_merged_and_a_whole_mapping_replaces():
    file = MINIMAL + "  template_kwargs: {a: !!str 1, b: {c: 2}}\n"
    merged = load(file, f"{KEY}.b.d=x: y #z", values={f"{KEY}.e": date(2026, 1, 2)})
    assert_template_kwargs(merged, {"a": "1", "b": {"c": 2, "d": "x: y #z"}, "e": "2026-01-02"})
    assert with_values(merged, {f"{KEY}.a": 5}).data.template_kwargs["a"] == 5
    assert merged.data.template_kwargs["a"] == "1"
    assert_template_kwargs(load(file, f"{KEY}.y=2", f"{KEY}={{x: 1}}"), {"x": 1, "y": 2})
    assert_template_kwargs(load(file, f"{KEY}=null"), {})


TEXT = st.text("01e.-+_: #~aé\n", max_size=5) | st.sampled_from(["no", "true", "null", "1e5", "<<"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(["a", "no", "null", "é"]), VALUES, max_size=3))
def test_a_mapping_survives_being_written_out(mapping):
    config = apply_overrides(REQUIRED | {KEY: mapping})
    assert_template_kwargs(load(to_yaml(config.model_dump(mode="json"))), mapping)


def test_a_mapping_survives_pyyamls_own_writer():
    mapping = {"a": ["no", "false", "3", "2026-01-02", "", None, False, 1e-5, 1e20], "on": {}}
    config = apply_overrides(REQUIRED | {KEY: mapping})
    assert_template_kwargs(load(yaml.safe_dump(config.model_dump(mode="json"))), mapping)


@pytest.mark.parametrize(
    ("overrides", "values", "message"),
    [
        ([f"{KEY}=false"], {}, "cannot be False. Expected: a mapping"),
        ([f"{KEY}={{a: 1, a: 2}}"], {}, "a is set twice"),
        ([f"{KEY}={{a: 1"], {}, "not valid YAML"),
        ([f"{KEY}.=1"], {}, "names no variable"),
        ([f"{KEY}.a=1", f"{KEY}.a.b=1"], {}, "not a mapping"),
        ([], {KEY: {"a": {1}}}, "it holds a set"),
        ([], {f"{KEY}.a": float("nan")}, "finite numbers"),
    ],
)
def test_a_bad_mapping_is_refused(overrides, values, message):
    with pytest.raises(InputError, match=message):
        load(MINIMAL, *overrides, values=values)
