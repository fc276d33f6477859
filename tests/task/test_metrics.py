"""Every metric against scikit-learn's or lifelines's: to 1e-6 at a site, and 1e-3 when pooled."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines.utils import concordance_index
from pydantic import TypeAdapter
from scipy.special import expit, logsumexp, softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from task.data.spec import Column, DataSpec
from task.objectives import classes, multi_label, regression, survival
from task.objectives.catalog import objective_for
from task.objectives.tallies import MeanTally, Tally, plots, pooled_metrics, site_metrics

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:sklearn"),
]

WIRE = TypeAdapter(Tally)
SITES = [slice(0, 1), slice(1, 40), slice(40, 400), slice(400, None)]
SHAPES = {
    "plain": lambda z: z,
    "ties": lambda z: z.round() * 0.7,
    "equal": np.zeros_like,
    "saturated": lambda z: 300 * z,
    "two clusters": lambda z: z + 60 * np.sign(z),
    "narrow": lambda z: 3 + 1e-5 * z,
    "narrow with outliers": lambda z: np.where(np.abs(z) > 2.5, z, 1e-4 * z),
}
CASES = [*SHAPES, "rare", "absent"]


def sent(tally):
    return WIRE.validate_json(WIRE.dump_json(tally))


def tallies_of(tally, outputs, targets, *more):
    return [sent(tally(outputs[site], targets[site], *more)) for site in SITES]


def assert_like(reference, tallies, outputs, targets):
    for site, tally in zip(SITES, tallies, strict=True):
        expected = reference(outputs[site], targets[site])
        assert site_metrics(tally) == pytest.approx(expected, abs=1e-6)
    pooled, expected = pooled_metrics(tallies), reference(outputs, targets)
    assert pooled.pop("auc", None) == pytest.approx(expected.pop("auc", None), abs=1e-3)
    assert pooled == pytest.approx(expected, abs=1e-6)


def classified(case, size, count=1000, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(size - (case == "absent"), size=count)
    if case == "rare":
        labels = np.where(rng.random(count) < 0.01, size - 1, labels % (size - 1))
    logits = rng.normal(size=(count, size)) + np.eye(size)[labels]
    logits = SHAPES.get(case, SHAPES["plain"])(logits)
    if case == "ties":
        # Equal scores come from equal rows, and not from sums that rounding may tell apart.
        rows = rng.normal(size=(2 * size, size)) + np.tile(np.eye(size), (2, 1))
        logits = rows[(labels + rng.choice([0, 1, size], count)) % len(rows)]
    return logits.astype(np.float32), labels


def mean(values):
    known = [value for value in values if value is not None and not np.isnan(value)]
    return np.mean(known) if known else None


def log_odds(logits, k):
    wide = logits.astype(np.float64)
    return wide[:, k] - logsumexp(np.delete(wide, k, axis=1), axis=1)


def auc(truth, scores):
    return sk.roc_auc_score(truth, scores) if 0 < truth.sum() < len(truth) else None


def binary(truth, given, scores):
    _, recall, f1, _ = sk.precision_recall_fscore_support(
        truth, given, labels=[False, True], zero_division=np.nan
    )
    return {
        "f1": mean([f1[1]]),
        "auc": auc(truth, scores),
        "sensitivity": mean([recall[1]]),
        "specificity": mean([recall[0]]),
    }


def class_reference(logits, labels, positive):
    predicted = logits.argmax(axis=1)
    metrics = {
        "accuracy": sk.accuracy_score(labels, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted),
    }
    if positive is not None:
        scores = log_odds(logits, positive)
        return metrics | binary(labels == positive, predicted == positive, scores)
    aucs = [auc(labels == k, log_odds(logits, k)) for k in np.unique(labels)]
    return metrics | {"f1": sk.f1_score(labels, predicted, average="macro"), "auc": mean(aucs)}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("size", "positive"), [(2, 1), (2, 0), (4, None), (4, 3)])
def test_classes(case, size, positive):
    logits, labels = classified(case, size)
    tallies = tallies_of(classes.tally, logits, labels, positive)
    assert_like(lambda *part: class_reference(*part, positive), tallies, logits, labels)


def test_the_macro_auc_is_that_of_the_probabilities():
    logits, labels = classified("plain", 10)
    expected = sk.roc_auc_score(labels, softmax(np.float64(logits), axis=1), multi_class="ovr")
    assert site_metrics(classes.tally(logits, labels))["auc"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("size", [21, 101])
def test_with_many_classes_the_pooled_auc_is_a_mean_over_sites(size):
    logits, labels = classified("plain", size, 500)
    tallies = tallies_of(classes.tally, logits, labels)
    expected = class_reference(logits[SITES[1]], labels[SITES[1]], None)
    assert site_metrics(tallies[1]) == pytest.approx(expected, abs=1e-6)
    aucs = [site_metrics(tally)["auc"] for tally in tallies[1:]]
    expected = class_reference(logits, labels, None)
    expected["auc"] = np.average(aucs, weights=[39, 360, 100])
    assert pooled_metrics(tallies) == pytest.approx(expected, abs=1e-6)
    assert set(plots(tallies)) == {"calibration"} | ({"confusion"} if size <= 100 else set())
    tallies = tallies_of(classes.tally, logits, labels, 5)
    assert_like(lambda *part: class_reference(*part, 5), tallies, logits, labels)


@pytest.mark.parametrize("case", ["plain", "saturated", "narrow with outliers", "rare"])
def test_pooled_auc_of_sites_too_large_for_fine_bins(case):
    logits, labels = classified(case, 2, 60_000)
    tallies = [sent(classes.tally(logits[i::3], labels[i::3])) for i in range(3)]
    expected = auc(labels, log_odds(logits, 1))
    assert pooled_metrics(tallies)["auc"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("case", ["plain", "ties", "narrow"])
def test_pooled_auc_of_many_small_sites_that_have_one_class_each(case):
    logits, labels = classified(case, 2, 600)
    sites = np.array_split(labels.argsort(), 200)
    tallies = [classes.tally(logits[site], labels[site]) for site in sites]
    expected = auc(labels, log_odds(logits, 1))
    assert pooled_metrics(tallies)["auc"] == pytest.approx(expected, abs=1e-3)


def label_reference(logits, marks):
    columns = [(t == 1, z > 0, z) for t, z in zip(marks.T, logits.T, strict=True)]
    each = [binary(*column) for column in columns]
    return {name: mean(metrics[name] for metrics in each) for name in each[0]} | {
        "accuracy": 1 - sk.hamming_loss(marks, logits > 0),
        "balanced_accuracy": mean(sk.balanced_accuracy_score(*column[:2]) for column in columns),
    }


@pytest.mark.parametrize("case", CASES)
def test_multi_label(case):
    rng = np.random.default_rng(1)
    marks = np.float32(rng.random((1000, 2)) < [0.4, {"rare": 0.01, "absent": 0}.get(case, 0.2)])
    logits = SHAPES.get(case, SHAPES["plain"])(rng.normal(size=marks.shape) + marks - 0.5)
    logits = logits.astype(np.float32)
    assert_like(label_reference, tallies_of(multi_label.tally, logits, marks), logits, marks)


def test_a_positive_class_singles_out_one_label():
    logits, labels = classified("plain", 3)
    marks = np.eye(3)[labels]
    names = ("a", "b", "c")
    spec = DataSpec(input_shape=(1,), objective="multi-label", classes=names, positive_class="c")
    metrics = site_metrics(objective_for(spec).tally(logits, marks))
    expected = binary(labels == 2, logits[:, 2] > 0, logits[:, 2])
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def regression_reference(predicted, true):
    return {
        "mae": sk.mean_absolute_error(true, predicted),
        "rmse": sk.root_mean_squared_error(true, predicted),
        "r2": sk.r2_score(true, predicted) if np.ptp(true) else None,
    }


@pytest.mark.parametrize(("centre", "scale"), [(0, 1), (250, 40), (1e7, 0.5), (0, 1e-9)])
def test_regression_is_measured_in_the_targets_unit(centre, scale):
    rng = np.random.default_rng(2)
    targets = np.sort(rng.standard_normal(1000, np.float32).round(1))
    outputs = targets[:, None] + rng.standard_normal((1000, 1), np.float32)
    target = Column(name="y", kind="numeric", mean=centre, scale=scale)
    spec = DataSpec(input_shape=(1,), classes=(), objective="regression", target=target)
    tallies = tallies_of(objective_for(spec).tally, outputs, targets)
    predicted, true = (np.float64(values) * scale + centre for values in (outputs[:, 0], targets))
    assert_like(regression_reference, tallies, predicted, true)
    plot = plots(tallies)["predicted_true"]
    counts = np.histogram2d(true, predicted, plot["edges"])[0]
    assert plot["cells"] == [[t, p, counts[t, p]] for t, p in np.argwhere(counts)]
    assert len(plot["edges"]) <= 49


def test_r2_of_equal_targets_is_undefined():
    tallies = [regression.tally(np.zeros(count), np.full(count, 0.1)) for count in (3, 7)]
    assert pooled_metrics(tallies) == pytest.approx({"mae": 0.1, "rmse": 0.1, "r2": None})


def c_index(risks, targets):
    try:
        return concordance_index(targets[:, 0], -risks, targets[:, 1])
    except ZeroDivisionError:
        return None


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 5), st.booleans()), min_size=1))
def test_c_index_with_ties_of_every_kind(rows):
    table = np.array(rows, np.float64)
    metrics = site_metrics(sent(survival.tally(table[:, 0], table[:, 1:])))
    assert metrics == pytest.approx({"c_index": c_index(table[:, 0], table[:, 1:])}, abs=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_the_pooled_c_index_is_over_the_pairs_within_sites(case):
    rng = np.random.default_rng(3)
    risks = rng.normal(size=1000)
    events = rng.random(1000) < {"rare": 0.01, "absent": 0}.get(case, 0.6)
    targets = np.column_stack([rng.exponential(20 * np.exp(-risks)), events]).astype(np.int64)
    risks = SHAPES.get(case, SHAPES["plain"])(risks).astype(np.float32)
    tallies = tallies_of(survival.tally, risks, targets)
    concordant = pairs = 0
    for site, tally in zip(SITES, tallies, strict=True):
        expected, times, died = c_index(risks[site], targets[site]), targets[site, 0], events[site]
        assert site_metrics(tally)["c_index"] == pytest.approx(expected, abs=1e-6)
        count = sum(((times > time) | ((times == time) & ~died)).sum() for time in times[died])
        concordant, pairs = concordant + (expected or 0) * count, pairs + count
    assert pooled_metrics(tallies)["c_index"] == pytest.approx(
        concordant / pairs if pairs else None
    )
    groups = plots(tallies)["risk_groups"]
    assert groups["samples"] == np.histogram(np.float64(risks), groups["edges"])[0].tolist()
    assert groups["events"] == np.histogram(np.float64(risks[events]), groups["edges"])[0].tolist()


def test_own_metrics_are_means_over_the_samples_that_have_them():
    tallies = [
        sent(MeanTally(samples=1, means={"dice": 0.2, "hd95": float("inf"), "iou": None})),
        sent(MeanTally(samples=3, means={"dice": 0.6, "hd95": 4})),
    ]
    assert site_metrics(tallies[0]) == {"dice": 0.2, "hd95": None, "iou": None}
    assert pooled_metrics(tallies) == pytest.approx({"dice": 0.5, "hd95": 4, "iou": None})
    assert plots(tallies) == {}


@pytest.mark.parametrize("case", [case for case in CASES if case != "absent"])
def test_the_roc_curve_encloses_the_auc(case):
    logits, labels = classified(case, 2)
    [curve] = plots(tallies_of(classes.tally, logits, labels))["roc"]
    assert (curve["class"], len(curve["fpr"]) <= 200) == (1, True)
    assert [curve[rate][end] for end in (0, -1) for rate in ("fpr", "tpr")] == [0, 0, 1, 1]
    expected = auc(labels, log_odds(logits, 1))
    assert curve["auc"] == pytest.approx(expected, abs=1e-3)
    assert sk.auc(curve["fpr"], curve["tpr"]) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("size", "of"), [(2, "positive"), (12, "top"), (3, "labels")])
def test_confusion_and_calibration_are_those_of_all_samples(size, of):
    logits, labels = classified("plain", size)
    shares, predicted, marks = softmax(logits, axis=1), logits.argmax(axis=1), np.eye(size)[labels]
    tally, targets = (multi_label.tally, marks) if of == "labels" else (classes.tally, labels)
    drawn = json.loads(json.dumps(plots(tallies_of(tally, logits, targets)), allow_nan=False))
    truth, probability = {
        "positive": (labels, shares[:, 1]),
        "top": (predicted == labels, shares.max(axis=1)),
        "labels": (marks.ravel(), expit(logits).ravel()),
    }[of]
    observed, expected = calibration_curve(truth, probability, n_bins=10)
    calibration = drawn["calibration"]
    assert (calibration["of"], sum(calibration["counts"])) == (of, len(truth))
    assert calibration["observed"] == pytest.approx(observed)
    assert calibration["predicted"] == pytest.approx(expected, abs=1e-4)
    assert len(drawn["roc"]) == {2: 1, 12: 10, 3: 3}[size]
    if of != "labels":
        matrix = sk.confusion_matrix(labels, predicted)
        cells = [[t, p, matrix[t, p]] for t, p in np.argwhere(matrix)]
        assert drawn["confusion"] == {"size": size, "cells": cells}
