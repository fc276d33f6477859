import tomllib

import pytest

from scripts import tune_rates
from scripts.tune_rates import DIVERGED, Score, choose_rate, trial_settings
from server_app.data.simulated_data import SimulatedData
from server_app.data.splitting import DataCache
from strategies.registry import ALGORITHMS
from strategies.run_settings import RunSettings
from task.config.presets import tuned_rates


@pytest.mark.parametrize(
    ("accuracies", "chosen"),
    [
        ({0.01: 0.5, 0.03: 0.6, 0.1: 0.7, 0.3: 0.7}, 0.1),
        ({0.01: 0.5, 0.03: 0.6, 0.1: 0.7}, 0.03),  # The rate above the best one diverges.
        ({0.01: 0.5, 0.03: 0.6, 0.1: 0.4}, 0.01),
        ({0.01: 0.1, 0.03: 0.4, 0.1: 0.6, 0.3: 0.1}, 0.03),
        ({0.003: 0.54, 0.01: 0.5, 0.03: 0.54, 0.1: 0.9}, 0.01),  # The standard error is 0.05.
        ({0.001: 0.6, 0.003: 0.6, 0.01: 0.5}, 0.003),
        ({0.003: 0.8, 0.01: 0.3, 0.03: 0.4}, 0.003),
        ({0.003: 0.7, 0.01: 0.3, 0.03: 0.5, 0.1: 0.5}, 0.003),  # Both sides gain.
        ({0.003: 0.4, 0.01: 0.3, 0.03: 0.7, 0.1: 0.5}, 0.03),
        ({0.003: 0.5, 0.01: 0.3, 0.03: 0.54, 0.1: 0.5}, 0.003),
        ({0.0003: 0.8, 0.001: 0.7, 0.003: 0.6, 0.01: 0.5}, 0.0003),
        ({0.001: 0.6, 0.003: 0.5}, 0.001),
        ({0.001: 0.6}, 0.001),  # It goes on past a rate that diverges too.
        ({0.01: 0.1, 0.03: 0.3, 0.1: 0.5, 0.3: 0.7, 1: 0.9}, 0.3),
    ],
)
def test_the_search_moves_only_for_a_clear_and_safe_gain(accuracies, chosen):
    def score_of(rate):
        return Score(accuracies[rate], samples=100) if rate in accuracies else DIVERGED

    assert choose_rate(0.01, score_of) == chosen


@pytest.mark.parametrize("dataset", ["digits", "cifar10"])
def test_fedbuffs_trial_has_at_least_as_many_local_fits_as_the_others(dataset):
    plain, buffered = (
        RunSettings.resolve(trial_settings(dataset, "cnn", name)) for name in ("fedavg", "fedbuff")
    )
    clients = plain.flat()["clients"]
    fits = buffered.flat()["rounds"] * buffered.training.buffer(clients, fewest_sites=0)
    assert 1 <= fits / (plain.flat()["rounds"] * clients) <= 1.2


def test_the_command_adds_its_choice_to_the_table(tmp_path, monkeypatch):
    monkeypatch.setitem(tune_rates._JOBS, "digits", {"rounds": 1, "partition": "iid"})
    table = tmp_path / "rates.toml"
    table.write_text("[mnist.cnn]\nfedavg = 0.5\n")
    tune_rates.main("digits", ["linear"], algorithms="fedrep,fedavg", table=table)
    found = tomllib.loads(table.read_text())
    [(algorithm, rate)] = found.pop("digits")["linear"].items()
    assert algorithm == "fedavg"  # FedRep cannot train this model.
    assert rate > 0.01  # One round needs a high rate.
    assert found == {"mnist": {"cnn": {"fedavg": 0.5}}}


def test_a_tuned_model_has_a_rate_for_every_algorithm():
    for models in tuned_rates().values():
        for model, rates in models.items():
            assert ALGORITHMS.keys() - rates.keys() == ({"fedrep"} if model == "linear" else set())


@pytest.mark.parametrize(("revision", "rate"), [(1, 0.05), (2, 0.15)])
def test_an_earlier_releases_comparison_keeps_its_default_rate(revision, rate):
    data = SimulatedData.load({"algorithm": "fedavg"}, DataCache(revision))
    assert data.settings.training.lr == rate
