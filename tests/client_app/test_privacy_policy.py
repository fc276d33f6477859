"""A site that requires secure sums or DP, with the built-in apps in this process."""

import json

import pytest
from flwr.app import ConfigRecord, RecordDict
from typer.testing import CliRunner

from novalayer import SettingsError, load_run
from novalayer.cli.app import app
from novalayer.deploy.roster import own_line, pin
from novalayer.report import write_report
from novalayer.trained.export import open_model
from strategies.protocol.wire import CONFIG
from tests.client_app.test_policy import CODE, Sites
from tests.support.hospitals import settings_for, write_table
from tests.support.jobs import rows_of

TABLE = settings_for("classes") | {"algorithm": "fedavg"}
SECURE = TABLE | {"combine": "secure-sum"}


@pytest.fixture
def sites(tmp_path):
    return Sites(tmp_path, "abc")


@pytest.fixture
def private(tmp_path):
    public = write_table(tmp_path / "public.csv", 40, seed=9)
    return TABLE | {"dp_epsilon": 2, "batch_size": 30, "public_data": str(public)}


def require(sites, line, names="a"):
    sites.rule("[policy]\n", f"[policy]\n{line}\n", names)


def pin_all(sites):
    lines = sites.folder / "lines.txt"
    lines.write_text("".join(f"From the mail: {own_line(kit)}\r\n" for kit in sites.kits()))
    for kit in sites.kits():
        pin(kit, [str(lines)])


@pytest.mark.parametrize("rule", ["require-secure-sum", "require-secure-scores"])
def test_a_site_can_require_sums_and_joins_them_only_with_a_roster(rule, sites):
    require(sites, f"{rule} = true")
    assert f"`{rule}`" in sites.refusal(**TABLE)
    assert "deploy roster" in sites.refusal(**SECURE, secure_scores=True)
    pin_all(sites)
    run = load_run(sites.run(**SECURE, secure_scores=True).path)
    assert run.metrics[0]["aggregated"] == run.metrics[0]["evaluated"] == ["a", "b", "c"]
    assert run.global_metrics["auc"] > 0.5
    assert not run.plots


def test_a_site_that_is_not_in_the_roster_gets_no_share(sites):
    pin_all(sites)
    sites.rule(own_line(sites.kits()[2])[-64:], "0" * 64, "a")
    assert "the signing key of client c is not in its roster" in sites.refusal(**SECURE)
    assert not any('"sealed":{"' in words for words in sites.said)


def test_a_site_joins_no_sum_that_could_be_over_too_few(sites):
    pin_all(sites)
    require(sites, "fewest-sites = 4")
    assert "Set min-clients to 4" in sites.refusal(**SECURE)


def test_a_roster_takes_no_broken_line_and_no_second_key(sites):
    pin_all(sites)
    a, b, _ = sites.kits()
    before = a.file.read_text()
    for line, why in ((own_line(b)[:-1], "broken"), (own_line(b)[:-64] + "0" * 64, "two differ")):
        with pytest.raises(SettingsError, match=why):
            pin(a, [line])
    assert a.file.read_text() == before
    assert sorted(a.config.policy.roster) == ["b", "c"]


def test_with_dp_no_figure_of_the_data_leaves_but_its_size(sites, private):
    require(sites, "require-dp = true")
    sites.rule("share-label-counts = false", "share-label-counts = true")
    assert "needs public-data" in sites.refusal(**TABLE)
    assert "`require-dp`" in sites.refusal(**TABLE, public_data=private["public_data"])
    sites.said.clear()
    directory = sites.run(**private | {"algorithm": "flayer", "rounds": 2})
    joined, *reports = map(json.loads, sites.said)
    told = [joined[key] for key in ("samples", "test_samples", "label_counts", "checksum")]
    assert told == [90, 0, None, ""]
    assert [report["scores"] for report in reports] == [None] * 3
    assert [report["training"]["loss"] for report in reports[:2]] == [None] * 2
    assert load_run(directory.path).finished
    assert 1.98 < open_model(sites.folder / "a", "a").card.epsilon <= 2
    write_report(directory)
    assert "The sites kept their scores" in directory.report.read_text()


def test_with_dp_a_refusal_does_not_name_a_class(sites, private):
    sites.table.write_text(sites.table.read_text().replace(",yes,", ",leprosy,", 10))
    assert "the site's log has the cause" in sites.refusal(**private)
    assert "leprosy" not in "".join(sites.said)


def test_a_site_at_its_budget_refuses_more_rounds_and_new_runs(sites, private):
    require(sites, "dp-budget = 3")
    first = sites.run(**private)
    assert "`dp-budget`" in sites.refusal(**TABLE, public_data=private["public_data"])
    too_much = sites.run(**private | {"dp_epsilon": 2.9, "rounds": 3})
    assert all("`dp-budget`" in row["dropped"]["a"] for row in rows_of(too_much.path))
    sites.serve({"resume": str(first.path), "rounds": 4})
    assert ["a" in row["aggregated"] for row in rows_of(first.path)] == [True, True, False, False]
    shown = CliRunner().invoke(app, ["deploy", "ledger", str(sites.folder / "a")]).output
    assert shown.count(" steps") == 1
    assert f"Spent in all: ε {rows_of(first.path)[1]['clients']['a']['epsilon']:.3f}" in shown


def test_a_lost_ledger_is_not_an_empty_one(sites, private):
    sites.run(**private)
    (sites.folder / "a/state/privacy/a/ledger.json").unlink()
    assert "ledger is missing" in rows_of(sites.run(**private).path)[0]["dropped"]["a"]


def test_a_server_gets_only_a_few_answers_on_whether_the_rows_fit(sites, private):
    require(sites, "require-dp = true\ndp-readings = 2")
    sites.run(**private)
    sites.run(**private, label_map="yes=ill")
    assert "`dp-readings`" in sites.refusal(**private, label_map="yes=sick")
    assert rows_of(sites.run(**private, seed=1).path)[0]["aggregated"] == ["a", "b", "c"]


def test_a_task_of_ones_own_runs_with_dp_at_sites(sites):
    (sites.folder / "own.py").write_text(CODE)
    sites.approve(str(sites.folder / "own.py"))
    directory = sites.run(task=f"{sites.folder}/own.py:task", algorithm="fedavg", dp_epsilon=2)
    assert 1.98 < load_run(directory.path).epsilon <= 2


def with_huge_scales(kind):
    """Tamper with the first message of this kind, so that its site's inputs would all be 0."""
    done = []

    def tamper(request):
        if request.metadata.message_type == kind and not done:
            config = json.loads(request.content[CONFIG]["json"])
            for column in config["spec"]["columns"]:
                column["scale"] = 1e30
            changed = ConfigRecord({**request.content[CONFIG], "json": json.dumps(config)})
            request.content = RecordDict({**request.content, CONFIG: changed})
            done.append(request)

    return tamper


def test_a_site_that_is_sent_another_encoding_is_not_summed_with_the_others(sites):
    pin_all(sites)
    honest = sites.run(**SECURE).model.read_bytes()
    sites.tamper = with_huge_scales("query.join")
    assert sites.run(**SECURE).model.read_bytes() == honest
    sites.tamper = with_huge_scales("train")
    assert "differs in its form" in sites.refusal(**SECURE)
