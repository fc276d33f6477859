"""Whether federating helped: folds, the table by site, and the sentence, on real runs."""

import csv

import numpy as np
import pytest

from novalayer import load_run
from novalayer.comparison.design import Design
from novalayer.comparison.directory import ComparisonDirectory
from novalayer.comparison.gain import Gain
from novalayer.comparison.intervals import wilson
from novalayer.comparison.summary import summarise
from novalayer.comparison.verdict import Contest, _sentence
from tests.support.jobs import run_job
from tests.support.patients import patients, write, write_sites

JOB = {"algorithms": "local,fedavg", "model": "linear", "rounds": 4, "lr": 0.3, "seeds": 1}


def compared(out, nodes, **given):
    design = Design().overridden(JOB | given)
    directory = ComparisonDirectory.for_design(out, design)
    for cell, seed in design.schedule.jobs:
        directory.begin(cell, seed)
        run_job(directory.run_path(cell, seed), nodes, **cell.settings, seed=seed, eval_every=0)
    return out


def sheet(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_folds_test_every_sample_once_and_sites_that_need_no_help_show_no_gain(cli, tmp_path):
    out = compared(tmp_path / "out", 3, dataset=str(write_sites(tmp_path / "sites")), folds=4)
    output = cli("report", out)
    for text in (output, *((out / name).read_text() for name in ("summary.md", "report.html"))):
        assert "No algorithm was shown to beat training alone: fedavg" in text
    sites = sheet(out / "sites.csv")
    assert len(sites) == 6
    for row in sites:
        runs = [load_run(path) for path in out.glob(f"runs/{row['name']}-seed0-fold?of4")]
        scores = [run.metrics[-1]["clients"][row["client"]] for run in runs]
        share = sum(own["personal_accuracy"] * own["test_samples"] for own in scores) / 200
        assert row["test_samples"] == "200"
        found = [float(row[name]) for name in ("score", "low", "high")]
        assert found == pytest.approx([share, *wilson(share, 200)])
        assert f"{100 * share:.1f} (" in output
    assert sorted(row["fold"] for row in sheet(out / "runs.csv")) == list("11223344")


@pytest.mark.slow
def test_sites_that_are_too_small_alone_are_shown_to_gain(cli, tmp_path):
    rng = np.random.default_rng(0)
    for site in range(10):
        x = rng.normal(size=(40, 30)).round(3)
        columns = {f"x{i}": own for i, own in enumerate(x.T)} | {"label": (x.sum(1) > 0) * 1}
        write(tmp_path / "sites" / f"{site}.csv", columns)
    out = compared(tmp_path / "out", 10, dataset=str(tmp_path / "sites"), folds=5)
    assert "Training alone was shown to be beaten by fedavg: it leads by" in cli("report", out)
    [gain] = sheet(out / "gains.csv")
    assert float(gain["difference"]) > float(gain["difference_ci95"]) > 0


@pytest.mark.parametrize(
    ("given", "sentence"),
    [({}, "a single run of each cannot tell"), ({"algorithms": "fedavg"}, "local was not run")],
)
def test_what_cannot_be_told_is_said_and_so_are_invented_clients(given, sentence, cli, tmp_path):
    table = str(write(tmp_path / "bank.csv", patients(400)))
    output = cli("report", compared(tmp_path / "out", 2, dataset=table, clients=2, **given))
    assert sentence in output
    assert "The clients are invented: bank.csv" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--folds 1", "folds must be a count from 2 to 100"),
        ("--folds 3 --fold 1/3", "folds runs every one of them"),
        ("--folds 3 --dataset t.csv --order-column age", "later rows"),
    ],
)
def test_folds_that_cannot_be_are_refused(arguments, message, cli, tmp_path):
    write(tmp_path / "t.csv", patients())
    assert message in cli("compare", "--algorithms", "local", *arguments.split(), expect=2)


def test_a_lead_that_rounds_to_nothing_is_called_level(tmp_path):
    out = compared(tmp_path / "out", 3, dataset=str(write_sites(tmp_path / "sites")))
    summary = summarise(ComparisonDirectory.open(out))
    alone, shared = summary.lines
    sentence = _sentence([Contest(shared, alone, Gain(5, -0.00002, 0.024))], summary)
    assert "fedavg is level with it in accuracy (95% interval of its lead -2.4 to 2.4)" in sentence
