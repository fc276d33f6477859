import tomllib

import pytest

from scripts import tune_rates
from scripts.tune_rates import (
    DIVERGED,
    Score,
    at_full_width,
    choose_rate,
    choose_rates,
    trial_settings,
    untuned_rates,
)
from server_app.data.simulated_data import SimulatedData
from server_app.data.splitting import DataCache
from strategies.registry import ALGORITHMS
from strategies.run_settings import RunSettings
from task.config.presets import tuned_rates
from task.models import MODELS, find_model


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


def test_an_adaptive_servers_rate_is_chosen_first_and_only_downwards():
    accuracies = {(0.01, 0.005): 0.1, (0.003, 0.005): 0.3, (0.003, 0.015): 0.4, (0.003, 0.05): 0.4}
    tried = []

    def score_of(rates):
        tried.append((rates["server-lr"], rates["lr"]))
        return Score(accuracies.get(tried[-1], 0.2), samples=100)

    untuned = untuned_rates("cifar10", "cnn", "fedadam")
    assert choose_rates(untuned, score_of, tune_rates.UP) == {"server-lr": 0.003, "lr": 0.015}
    assert max(tried) == (0.01, 0.005)
    assert len(tried) == len(set(tried))
    assert untuned_rates("cifar10", "cnn", "scaffold") == {"lr": 0.005}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_narrow_vgg_trains_with_the_settings_of_the_full_one(algorithm):
    narrow = trial_settings("cifar100", "vgg11", algorithm) | {"lr": 0.05}
    full = {name: narrow[name] for name in narrow.keys() - {"batch-size", "weight-decay"}}
    expected = RunSettings.resolve(full | {"model": "vgg11"}, tuned_rate=False).training
    assert RunSettings.resolve(narrow).training == expected
    model = find_model(narrow["model"])((3, 32, 32), 10)
    assert (model.conv1.out_channels, model.fc.in_features) == (16, 128)


def test_only_the_servers_rate_shrinks_for_the_full_vgg():
    rates = {"server-lr": 0.003, "lr": 0.05}
    assert at_full_width("vgg11", rates) == {"server-lr": 0.00075, "lr": 0.05}
    assert at_full_width("cnn", rates) == rates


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
    table.write_text("[lr.mnist.cnn]\nfedavg = 0.5\n")
    tune_rates.main("digits", ["linear"], algorithms="fedrep,fedavg", table=table)
    [found] = tomllib.loads(table.read_text()).values()
    [(algorithm, rate)] = found.pop("digits")["linear"].items()
    assert algorithm == "fedavg"  # FedRep cannot train this model.
    assert rate > 0.01  # One round needs a high rate.
    assert found == {"mnist": {"cnn": {"fedavg": 0.5}}}


def test_a_tuned_model_has_a_rate_for_every_algorithm():
    for dataset, models in tuned_rates()["lr"].items():
        for model, rates in models.items():
            assert ALGORITHMS.keys() - rates.keys() == ({"fedrep"} if model == "linear" else set())
            adaptive = tuned_rates()["server-lr"][dataset][model]
            assert adaptive.keys() == {"fedadam", "fedyogi", "fedadagrad"}


def test_every_built_in_model_for_a_named_data_set_is_tuned():
    tuned = {model for models in tuned_rates()["lr"].values() for model in models}
    assert MODELS.keys() - tuned == {"unet"}  # No named data set has masks.


@pytest.mark.parametrize(("revision", "rate"), [(1, 0.05), (2, 0.15)])
def test_an_earlier_releases_comparison_keeps_its_default_rate(revision, rate):
    data = SimulatedData.load({"algorithm": "fedavg"}, DataCache(revision))
    assert data.settings.training.lr == rate
