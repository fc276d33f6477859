"""What a tally holds, and how it stands up to odd outputs and to damage on its way."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydantic import TypeAdapter, ValidationError

from strategies.protocol.header import Header
from task.objectives import classes, multi_label, regression, survival
from task.objectives.tallies import MeanTally, Tally, log_odds, plots, pooled_metrics, site_metrics
from task.objectives.tallies.base import pack, unpack

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WIRE = TypeAdapter(Tally)


def samples(kind, count=40):
    rng = np.random.default_rng(0)
    name, size = kind
    outputs = rng.standard_normal((count, size), np.float32)
    if name == "classes":
        return classes.tally, outputs, rng.integers(size, size=count)
    if name == "multi-label":
        return multi_label.tally, outputs, rng.integers(2, size=(count, size))
    if name == "regression":
        return regression.tally, outputs, rng.normal(size=count)
    return survival.tally, outputs, rng.integers([9, 2], size=(count, 2))


KINDS = [("classes", size) for size in (2, 3, 120)]
KINDS += [("multi-label", 2), ("multi-label", 25), ("regression", 1), ("survival", 1)]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


def tally_of(kind, count=40):
    tally, outputs, targets = samples(kind, count)
    return tally(outputs, targets)


def assert_usable(tallies):
    metrics = pooled_metrics(tallies)
    json.dumps([metrics, plots(tallies)], allow_nan=False)
    shares = [value for name, value in metrics.items() if name not in ("mae", "rmse", "r2")]
    assert all(value is None or 0 <= value <= 1 + 1e-12 for value in shares)


@each_kind
def test_a_tally_travels_in_a_strict_header(kind):
    class Scores(Header):
        tally: Tally | None

    scores = Scores(tally=tally_of(kind))
    assert Scores.model_validate_json(scores.model_dump_json()) == scores


@each_kind
def test_a_tally_says_nothing_of_the_samples_order(kind):
    tally, outputs, targets = samples(kind)
    # Sums of quarters are exact in any order.
    outputs, targets = np.round(outputs * 4) / 4, np.round(targets * 4) / 4
    one, other = tally(outputs, targets), tally(outputs[::-1], targets[::-1])
    rounded = {"mean", "squared_deviations"}
    assert one.model_dump(exclude=rounded) == other.model_dump(exclude=rounded)


@pytest.mark.parametrize("kind", KINDS[:5], ids=str)
def test_a_tally_is_the_same_when_it_is_made_in_blocks(kind, monkeypatch):
    whole = tally_of(kind)
    monkeypatch.setattr(log_odds, "_BLOCK", 50)
    assert tally_of(kind) == whole


@each_kind
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_outputs_that_are_not_finite_have_no_tally(kind, value):
    tally, outputs, targets = samples(kind)
    outputs[3, 0] = value
    assert tally(outputs, targets) is None
    assert tally(outputs[:0], targets[:0]) is None


@pytest.mark.parametrize(
    ("tally", "shape", "targets"),
    [
        (classes.tally, (4, 3, 8, 8), np.zeros((4, 8, 8), np.int64)),
        (classes.tally, (4, 3), np.full((4, 3), 1 / 3)),
        (classes.tally, (4, 1), np.full(4, 0.9)),
        (classes.tally, (4, 3), np.array([0, 1, 2, 3])),
        (classes.tally, (4, 3), np.array([0, 1, 2, -100])),
        (classes.tally, (4, 3), np.array(["a"] * 4)),
        (classes.tally, (4, 3), np.zeros(5, np.int64)),
        (classes.tally, (4, 10_001), np.zeros(4, np.int64)),
        (multi_label.tally, (4, 3), np.full((4, 3), 0.9)),
        (multi_label.tally, (4, 3), np.zeros(4)),
        (regression.tally, (4, 2), np.zeros((4, 2))),
        (regression.tally, (4, 1), np.full(4, np.nan)),
        (survival.tally, (4, 2), np.ones((4, 2))),
        (survival.tally, (4, 1), np.ones(4)),
    ],
)
def test_other_forms_of_targets_have_no_tally(tally, shape, targets):
    assert tally(np.zeros(shape, np.float32), targets) is None


@pytest.mark.parametrize("kind", [KINDS[i] for i in (0, 1, 3, 5, 6)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(data=st.data())
def test_any_finite_outputs_can_be_tallied_and_pooled(kind, dtype, data):
    tally, outputs, targets = samples(kind, 6)
    finite = {"allow_nan": False, "allow_infinity": False}
    outputs = data.draw(arrays(dtype, outputs.shape, elements=finite))
    tallies = [tally(outputs[part], targets[part]) for part in (slice(0, 1), slice(1, 6))]
    if None in tallies:
        assert kind[1] == 1
        assert np.abs(outputs).max() > 1e100
    else:
        assert_usable([WIRE.validate_json(WIRE.dump_json(tally)) for tally in tallies])


def damaged(value):
    """Yield copies of a JSON value with one thing wrong."""
    yield from (None, [], {}, "", True, -1, 0, 2**31 - 1, 10**400, 1e308, 1e-320, float("nan"))
    if isinstance(value, int | float):
        yield from (value + 1, value - 1, 32, 400, -400, 2**32, 1.0)
    elif isinstance(value, str) and value[0] in "124":
        numbers = unpack(value)
        yield from (value[:-1], "8" + value[1:], value + "é", "1", pack(numbers[1:]))
        yield from map(pack, (numbers[::-1], numbers + 1, 0 * numbers, 0 * numbers + 2**32 - 1))
    elif isinstance(value, list):
        yield from (value[1:], value * 2)
        yield from ([wrong, *value[1:]] for wrong in damaged(value[0]))
    elif isinstance(value, dict):
        yield value | {"extra": 1}
        for key in value:
            yield from (value | {key: wrong} for wrong in damaged(value[key]))


@each_kind
def test_a_damaged_tally_is_refused_or_harmless(kind):
    sound = tally_of(kind)
    refused = 0
    for wrong in damaged(sound.model_dump(mode="json")):
        try:
            tally = WIRE.validate_json(json.dumps(wrong))
        except ValidationError:
            refused += 1
            continue
        assert tally.samples == sound.samples
        assert_usable([tally])
        assert_usable([sound, tally, tally])
    assert refused > 100


@pytest.mark.parametrize(
    "means",
    [{"": 1}, {"a" * 65: 1}, {"\x1b[2J": 1}, {"a": "1"}, {str(i): 0 for i in range(65)}],
)
def test_own_metrics_are_few_and_have_plain_names(means):
    with pytest.raises(ValidationError):
        MeanTally(samples=1, means=means)


def test_rates_are_pooled_as_means_with_tallies_of_the_same_classes_only():
    two, three = tally_of(KINDS[0]), tally_of(KINDS[1])
    rates = two.aggregates(1)
    assert site_metrics(rates) == pytest.approx(site_metrics(two))
    perfect = rates.model_copy(update={"samples": 3 * two.samples, "means": {"auc": 1.0}})
    expected = (site_metrics(two)["auc"] + 3) / 4
    assert pooled_metrics([perfect, two])["auc"] == pytest.approx(expected)
    assert set(pooled_metrics([rates, three]).values()) == {None}


def test_tallies_that_do_not_fit_each_other_have_no_pooled_values():
    two, three = tally_of(KINDS[0]), tally_of(KINDS[1])
    for odd in three, tally_of(KINDS[3]), tally_of(KINDS[5]), MeanTally(samples=1, means={}):
        assert pooled_metrics([odd, two, two]) == dict.fromkeys(site_metrics(two))
        assert plots([odd, two, two]) == {}
    assert (pooled_metrics([]), plots([])) == ({}, {})


@pytest.mark.parametrize(
    ("kind", "count", "most"),
    [
        (("classes", 10), 45, 5000),
        (("classes", 20), 30_000, 1_400_000),
        (("classes", 10_000), 200, 5000),
        (("multi-label", 10_000), 20, 150_000),
        (("regression", 1), 100_000, 15_000),
        (("survival", 1), 100_000, 500),
    ],
)
def test_a_tally_stays_small(kind, count, most):
    assert len(WIRE.dump_json(tally_of(kind, count))) < most
