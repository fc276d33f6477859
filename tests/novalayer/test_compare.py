"""`compare`, on runs of the real apps. Flower's processes are in tests/end_to_end."""

import csv
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from novalayer import SettingsError, load_run
from novalayer.comparison.design import Design
from novalayer.comparison.directory import ComparisonDirectory
from novalayer.comparison.intervals import Estimate
from tests.support.jobs import run_job
from tests.support.processes import REPOSITORY

JOB = {"rounds": 3, "local-steps": 4, "max-samples": 400, "fraction": 0.75, "drop-upload": 0.2}


def cells(**given):
    return {cell.label: cell.settings for cell in Design().overridden(given).cells}


def test_a_setting_goes_where_it_fits():
    found = cells(algorithms="flayer,fednova", momentum=0.5, sweep={"flayer_gain": [1, 2]})
    assert found == {
        "flayer flayer-gain=1": {"algorithm": "flayer", "flayer-gain": 1},
        "fednova": {"algorithm": "fednova", "momentum": 0.5},
        "flayer flayer-gain=2": {"algorithm": "flayer", "flayer-gain": 2},
    }
    found = cells(algorithms="local", sweep={"partition": ["iid", "dirichlet"], "alpha": [1, 2]})
    assert [label.removeprefix("local partition=") for label in found] == [
        "iid",
        "dirichlet alpha=1",
        "dirichlet alpha=2",
    ]


def test_pooled_is_spared_the_settings_about_many_clients():
    found = cells(
        algorithms="fedavg,pooled", selection="highest-loss", sweep={"fraction": [0.5, 0.7]}
    )
    assert list(found) == ["fedavg fraction=0.5", "pooled", "fedavg fraction=0.7"]
    assert found["pooled"] == {"algorithm": "pooled"}


def test_a_variant_overrides_the_shared_settings_and_their_alternatives():
    variants = {"plain": {}, "flat": {"flayer_rates": "uniform", "local_steps": 3}}
    assert cells(variants=variants, flayer_gain=5, local_epochs=2) == {
        "plain": {"flayer-gain": 5, "local-epochs": 2},
        "flat": {"flayer-rates": "uniform", "local-steps": 3},
    }


def test_a_variant_is_of_the_one_algorithm_that_is_listed():
    assert (
        cells(algorithms="ditto", variants={"slow": {"lr": 1e-3}})["slow"]["algorithm"] == "ditto"
    )
    with pytest.raises(SettingsError, match="which algorithm"):
        cells(algorithms="ditto,local", variants={"slow": {"lr": 1e-3}})


def test_an_own_algorithms_setting_is_kept_from_the_others():
    found = cells(algorithms=f"fedavg,{REPOSITORY}/examples/own_algorithm.py:FedAdam", fedadam_lr=1)
    assert ["fedadam-lr" in settings for settings in found.values()] == [False, True]


def test_the_baseline_is_taken_at_the_same_point_of_the_sweep():
    design = Design().overridden({"algorithms": "flayer,fedavg", "sweep": {"alpha": [1, 2]}})
    paired = [design.schedule.counterpart(cell, "fedavg").label for cell in design.cells]
    assert paired == ["fedavg alpha=1"] * 2 + ["fedavg alpha=2"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Say what to compare"),
        ("--algorithms fedavg,flayr", "Did you mean flayer?"),
        ("--algorithms fedavg,fedavg", "twice"),
        ("--algorithms fedavg,local --flayer-gain 2", "flayer-gain would be ignored"),
        ("--algorithms fedavg --seeds 0", "seeds must be a count"),
        ("--algorithms fedavg --seeds 1000000", "seeds must be a count from 1 to 10,000"),
        ("--algorithms fedavg --seeds 1,-2", "seed must be a whole number"),
        ("--algorithms fedavg --sweep lr", "--sweep takes SETTING=A,B"),
        ("--algorithms fedavg --sweep lr=0.1,-1", "lr must be a number, above 0"),
        ("--algorithms fedavg --sweep alpah=1,2", "Did you mean alpha?"),
        ("--algorithms fedavg --sweep seed=1,2", "Use --seeds"),
        ("--algorithms fedavg --sweep lr=1,2 --lr 3", "the sweep replaces it"),
        ("--algorithms fedavg --sweep local-epochs=1,2 --local-steps 3", "the sweep replaces it"),
        ("--algorithms fedavg --baseline local", "baseline must be one of fedavg"),
        ("--algorithms fedavg --lr 1 --tune-seeds 2", "nothing is tuned"),
        ("--algorithms fedavg --tune lr", "--tune takes SETTING=A,B"),
        ("--algorithms fedavg --tune lr=0.1,-1", "lr must be a number, above 0"),
        ("--algorithms fedavg --tune rl=1,2", "Unknown setting rl"),
        ("--algorithms fedavg --tune lr=1,2 --lr 3", "tuning replaces it"),
        ("--algorithms fedavg --tune lr=1,2 --sweep lr=3,4", "lr cannot be tuned: it is swept"),
        ("--algorithms fedavg --tune alpha=1,2", "changes the samples that are scored"),
        ("--algorithms fedavg --tune lr=1,2 --tune flayer-gain=1,2", "no algorithm has a use"),
        ("--algorithms fedavg,flayer --tune flayer-gain=1,2", "fedavg has only 1 to choose"),
        ("--algorithms fedavg --tune lr=1,2 --trials 3", "gets 3 trials, and fedavg has only 2"),
        ("--algorithms fedavg --trials 3", "nothing is tuned"),
        ("--algorithms fedavg --metric AUC", "Did you mean auc?"),
        ("--algorithms fedavg,fednova --optimizer adam", "FedNova's a_i is derived for SGD"),
        ("--algorithms pooled --fraction 0.5", "pooled trains in one place"),
        ("--algorithms fedavg --expected-sites a", "a comparison is a simulation"),
        ("--algorithms fedavg --model resnet", "Did you mean resnet18?"),
    ],
)
def test_a_bad_comparison_stops_before_anything_is_written(cli, arguments, message, tmp_path):
    assert message in cli("compare", *arguments.split(), expect=2)
    assert not list(tmp_path.iterdir())


def test_the_interval_is_students():
    found = Estimate.of([1, 2, None, 3])
    assert (found.mean, found.count) == (2, 3)
    assert found.margin == pytest.approx(4.303 / math.sqrt(3), 1e-3)
    assert Estimate.of([5]).margin is None


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    design = Design().overridden(JOB | {"algorithms": "flayer,fedavg,local", "seeds": 2})
    directory = ComparisonDirectory.for_design(tmp_path_factory.mktemp("comparison"), design)
    for cell in design.cells:
        for seed in design.seed_list:
            directory.begin(cell, seed)
            run_job(directory.run_path(cell, seed), **cell.settings, seed=seed)
    return directory.path


def test_within_a_seed_the_algorithms_meet_the_same_clients_and_faults(comparison):
    def course(name):
        run = load_run(comparison / "runs" / name)
        return run.clients, [(row["selected"], row["dropped"]) for row in run.metrics]

    assert course("flayer-seed0") == course("fedavg-seed0") == course("local-seed0")
    assert course("flayer-seed0") != course("flayer-seed1")


def test_the_tables_follow_from_the_runs(cli, comparison):
    output = cli("report", comparison)
    rows = {
        name: [load_run(comparison / f"runs/{name}-seed{seed}").metrics for seed in (0, 1)]
        for name in ("flayer", "fedavg", "local")
    }
    last = {
        name: np.array([r[-1]["personal_accuracy"] for r in both]) for name, both in rows.items()
    }
    own, alone = (
        np.array([[r[-1]["clients"][c]["personal_accuracy"] for c in "0123"] for r in rows[name]])
        for name in ("flayer", "local")
    )
    gain, target = last["flayer"] - last["fedavg"], math.floor(95 * last["fedavg"].mean()) / 100
    reached = [
        [row["personal_accuracy"] >= target for row in r].index(True) for r in rows["flayer"]
    ]
    expected = {
        "accuracy": last["flayer"].mean(),
        "difference": gain.mean(),
        "difference_ci95": 12.706 * abs(gain[0] - gain[1]) / 2,
        "worst_tenth": own.min(axis=1).mean(),
        "better_than_alone": (own > alone).mean(),
        "rounds_to_target": np.mean(reached) + 1,
        "bytes_to_target": np.mean(
            [
                sum(row["bytes_up"] + row["bytes_down"] for row in r[: last_row + 1])
                for r, last_row in zip(rows["flayer"], reached, strict=True)
            ]
        ),
        "bytes": sum(row["bytes_up"] + row["bytes_down"] for r in rows["flayer"] for row in r) / 2,
    }
    flayer, fedavg, local = csv.DictReader((comparison / "summary.csv").read_text().splitlines())
    assert {name: float(flayer[name]) for name in expected} == pytest.approx(expected, 1e-4)
    assert (fedavg["difference"], local["global_accuracy"], local["bytes"]) == ("", "", "0.0")

    files = ("summary.md", "summary.tex", "report.html")
    markdown, latex, page = ((comparison / name).read_text() for name in files)
    assert all(f"{100 * gain.mean():+.2f}" in text for text in (output, markdown, latex, page))
    assert re.search(r"^flayer .* [\d.]+ ± [\d.]+ +[+-][\d.]+ ± [\d.]+ ", output, re.M)
    best = max(("flayer", "fedavg"), key=lambda name: last[name].mean())
    assert f"<b>{last[best].mean():.1%}</b>accuracy of\n{best}" in page
    assert f"With {best}, in seed 0: against training alone, " in page
    assert latex.isascii()
    assert r"Accuracy \%" in latex
    assert page.count("<svg") == len(list(comparison.glob("figures/*.svg"))) == 7
    assert len(re.findall(r'href="runs/[\w-]+/report.html"', page)) == 6


def test_a_variants_name_stays_text_in_every_table(cli, tmp_path):
    variants = {r"[a]|<script>$\q$": {}, "007": {}, "a\x1b\nb": {}}
    design = Design().overridden({"variants": variants, "seeds": 1})
    ComparisonDirectory.for_design(tmp_path / "out", design).save()
    output = cli("report", "out")
    files = ("summary.md", "summary.tex", "report.html")
    markdown, latex, page = ((tmp_path / "out" / name).read_text() for name in files)
    assert r"[a]|<script>$\q$ " in output
    assert r"| \[a\]\|\<script\>\$\\q\$ |" in markdown
    assert r"{[}a]\textbar{}\ensuremath{<}script\ensuremath{>}\$\textbackslash{}q\$ " in latex
    assert r"<td>[a]|&lt;script&gt;$\q$</td>" in page
    assert all("007 " in text for text in (output, markdown, latex))
    assert r"a\x1b\nb " in output
    sheet = (tmp_path / "out/runs.csv").read_text()
    assert not any("\x1b" in text for text in (output, markdown, latex, page, sheet))


def test_a_comparison_can_grow_but_not_change(cli, comparison):
    def continued(**changes):
        design = ComparisonDirectory.open(comparison).manifest.design.overridden(changes)
        return ComparisonDirectory.for_design(comparison, design).manifest.schedule

    grown = continued(seeds=5, rounds="9", algorithms="fedper,local,flayer,fedavg", fraction="0.75")
    assert len(grown.jobs) == 20
    for changes, message in (
        ({"fraction": 0.5}, "holds runs with fraction = 0.75, and now it is 0.5"),
        ({"algorithms": "ditto"}, "flayer-seed0, which this comparison leaves out"),
        ({"rounds": 2}, "rounds must be at least 3"),
    ):
        with pytest.raises(SettingsError, match=message):
            continued(**changes)
    assert "lr cannot change" in cli("resume", comparison, "--lr", 1, expect=2)


@pytest.mark.parametrize("edited", ["own.py", "data.csv"])
def test_an_edited_file_is_noticed_and_the_report_runs_no_code(cli, edited, tmp_path):
    shutil.copy(REPOSITORY / "examples/own_algorithm.py", "own.py")
    Path("data.csv").write_text("x,label\n" + "".join(f"{i / 7},{i % 2}\n" for i in range(40)))
    given = {"algorithms": "own.py:FedAdam,local", "dataset": "data.csv", "rounds": 1, "seeds": 1}
    directory = ComparisonDirectory.for_design(tmp_path / "out", Design().overridden(given))
    first, second = directory.manifest.schedule.cells
    directory.begin(first, 0)
    run_job(directory.run_path(first, 0), 2, **first.settings)

    Path(edited).write_text(Path(edited).read_text() + "\n")
    with pytest.raises(SettingsError, match=rf"{edited}\S* \(content"):
        directory.begin(second, 0)
    Path("own.py").unlink()
    assert "local-seed0 does not count: It has not begun." in cli("report", "out")


def test_a_second_process_is_refused(cli, comparison):
    with ComparisonDirectory.open(comparison).locked():
        assert "Another process" in cli("resume", comparison, expect=1)
