import pickle

import pytest

from novalayer import FedNova, SettingsError
from strategies.run_settings import RunSettings


def resolved(**given):
    return RunSettings.resolve(given).flat()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rouns": 3}, "Unknown setting rouns. Did you mean rounds?"),
        ({"algorithm": "fednowa"}, "Did you mean fednova?"),
        ({"dataset": "fashion_mnist"}, "Did you mean fashion-mnist?"),
        ({"selection": "unifrom"}, "Did you mean uniform?"),
        ({"rounds": 0}, "rounds must be a whole number, at least 1; got 0."),
        ({"rounds": 2.5}, "rounds must be a whole number"),
        ({"rounds": True}, "rounds must be a whole number"),
        ({"lr": "fast"}, "lr must be a number, above 0; got 'fast'."),
        ({"lr": "nan"}, "lr must be a number"),
        ({"fraction": 1.5}, "above 0 and at most 1"),
        ({"algorithm": "fednova", "momentum": 1}, "at least 0 and below 1"),
        ({"local-epochs": "5..2"}, "a range (2..5)"),
        ({"local-epochs": "0"}, "a positive whole number"),
        ({"local-steps": "a=1,a=2"}, "one number per client"),
        ({"local-epochs": 1, "local-steps": 2}, "only one of local-epochs and local-steps"),
        ({"fraction": 1, "clients-per-round": 2}, "only one of fraction and clients-per-round"),
        (
            {"drop-second-upload": 0.1},
            "of fednova, flayer-nova, and algorithm is flayer",
        ),
        ({"algorithm": "fedavg", "flayer-mask": "all"}, "flayer-mask would be ignored"),
        ({"partition": "iid", "alpha": 1}, "alpha would be ignored"),
        ({"lr-decay": 0.5}, "no lr-milestones"),
        ({"lr-milestones": "a"}, "rounds such as 50,75"),
        ({"expected-sites": "../a"}, "sites must be names"),
        ({"workers": -1}, "workers must be a whole number, at least 0"),
        ({"expected-sites": "a,b", "dataset": "digits"}, "dataset is only for a simulation"),
        ({"expected-sites": "a,b", "fold": "1/5"}, "each site holds out test-fraction"),
        ({"numeric-columns": "Age", "text-columns": "age"}, "only one of numeric, categorical"),
        ({"objective": "survival"}, "objective survival needs time-column"),
        ({"objective": "classes", "time-column": "t"}, "time-column is for survival"),
    ],
    ids=str,
)
def test_bad_settings_get_their_cause(given, message):
    with pytest.raises(SettingsError) as error:
        RunSettings.resolve(given)
    assert message in str(error.value)


def test_strategies_check_their_arguments_alike():
    with pytest.raises(ValueError, match="Did you mean server-momentum"):
        FedNova(server_momentun=0.9)


def test_the_papers_setting_is_the_default():
    paper = {"alpha": 0.1, "batch-size": 10, "local-epochs": 1, "lr": 0.005, "flayer-gain": 20}
    assert resolved(dataset="fashion-mnist").items() >= paper.items()
    resnet = {"lr": 0.1, "flayer-gain": 1, "flayer-head-layers": 2}
    assert resolved(model="resnet18").items() >= resnet.items()


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"algorithm": "fednova", "local_steps": {"0": 1}, "lr_milestones": [2, 4], "alpha": "0.5"},
        {"partition": "classes", "clients_per_round": 2, "flayer_rates": "uniform"},
        {"expected_sites": ["a", "b"], "local_seconds": 1.5},
    ],
)
def test_resolved_settings_resolve_to_themselves(given):
    assert resolved(**resolved(**given)) == resolved(**given)


def test_a_setting_is_judged_with_the_presets_that_it_depends_on():
    assert resolved(dataset="cifar10", model="vgg11", lr_decay=0.5)["lr-milestones"] == "50,75"
    assert resolved(model="vgg11", algorithm="fednova", momentum="0.9")["lr"] == 0.02
    assert resolved(model="vgg11", algorithm="fednova", momentum="0.0")["lr"] == 0.05


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({}, 0.05),
        ({"server_momentum": "auto", "dp_epsilon": 0.0, "batch_size": 32}, 0.05),
        ({"algorithm": "flayer"}, 0.005),
        ({"lr": 0.3}, 0.3),
        ({"momentum": 0.9}, 0.005),
        ({"server_momentum": 0.9}, 0.005),
        ({"dp_epsilon": 3}, 0.005),
        ({"optimizer": "adam"}, 0.001),
        ({"dataset": "tiny-imagenet"}, 0.005),
        ({"dataset": "cifar10", "model": "resnet18"}, 0.01),
        ({"dataset": "cifar100", "model": "resnet18"}, 0.01),  # CIFAR-10's.
        ({"dataset": "digits", "model": "resnet18"}, 0.03),
    ],
)
def test_plain_sgd_on_a_named_data_set_has_its_algorithms_tuned_rate(given, rate):
    assert resolved(**{"algorithm": "fedavg", "dataset": "fashion-mnist"} | given)["lr"] == rate


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({}, 0.003),
        ({"algorithm": "fedadagrad"}, 0.03),
        ({"server_lr": 0.5}, 0.5),
        ({"momentum": 0.9, "lr": 0.1}, 0.003),
        ({"dataset": "digits"}, 0.01),
        ({"dataset": "cifar100", "model": "vgg11"}, 0.00075),  # At 0.003 it diverges.
        ({"dataset": "photos/", "model": "vgg11"}, 0.00075),
        ({"dataset": "a.csv", "model": "mlp"}, 0.01),
        ({"model": "own.py:build"}, 0.01),
        ({"model": "resnet18"}, 0.001),
        ({"model": "resnet18", "lr": 0.1}, 0.01),  # A lower one would stay at chance.
        ({"model": "resnet18", "momentum": 0.9}, 0.01),
        ({"model": "resnet18", "dataset": "digits"}, 0.003),
        ({"algorithm": "fednova", "server_optimizer": "yogi"}, 0.003),
        ({"algorithm": "fednova", "server_optimizer": "sgd"}, 1),
        ({"algorithm": "fednova"}, 1),
    ],
)
def test_an_adaptive_server_has_the_rate_that_was_tuned_for_the_model(given, rate):
    assert resolved(**{"algorithm": "fedadam", "dataset": "cifar10"} | given)["server-lr"] == rate


@pytest.mark.parametrize(
    ("algorithm", "model", "rates"),
    [
        ("fedadam", "resnet18", (0.003, 0.001)),
        ("fedadam", "cnn", (0.02, 0.003)),
        ("fedavg", "resnet18", (0.1, 1)),
        ("flayer", "resnet18", (0.1, 1)),
    ],
)
def test_on_a_users_data_only_an_adaptive_server_takes_tuned_rates(algorithm, model, rates):
    settings = resolved(algorithm=algorithm, model=model, dataset="photos/")
    assert (settings["lr"], settings["server-lr"]) == rates


def test_one_reading_lists_every_setting_that_would_be_ignored():
    given = {"momentum": 0.5, "partition": "iid", "alpha": 1, "lr-decay": 0.5, "decimal": "comma"}
    assert RunSettings.read(given).ignored.keys() == given.keys() - {"partition"}


def test_lists_and_tables_are_typed_however_they_are_given():
    as_flags = {"lr-milestones": "2,4", "freeze": "a,b", "label-map": "0=no", "dataset": "a.csv"}
    as_toml = as_flags | {"lr-milestones": [2, 4], "freeze": ["a", "b"], "label-map": {"0": "no"}}
    settings = RunSettings.resolve(as_flags)
    assert settings == RunSettings.resolve(as_toml)
    assert settings.training.lr_milestones == (2, 4)
    assert settings.job.freeze == ("a", "b")
    assert settings.reading.label_map == {"0": "no"}
    assert resolved(**as_toml).items() >= as_flags.items()


def test_a_list_is_stored_as_it_was_written_so_that_a_resume_finds_it_unchanged():
    written = {"lr-milestones": "2, 4", "ignore-columns": ' a ,"b"', "missing-values": "Age = 0"}
    settings = RunSettings.resolve(written | {"dataset": "a.csv"})
    assert settings.flat().items() >= written.items()
    assert pickle.loads(pickle.dumps(settings)).flat() == settings.flat()


def test_workers_may_be_zero_which_is_not_auto():
    assert resolved(workers=0)["workers"] == resolved(workers="0")["workers"] == 0
    assert "workers" not in resolved(workers="auto")
