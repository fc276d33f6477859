"""The settings that say what is run and where, as opposed to how it is trained."""

import math
from typing import Annotated, Any, Literal

import webencodings
from pydantic import AfterValidator

from strategies.settings.schema import Section, setting, split_list, split_pairs
from task.common import SettingsError, column_key
from task.common.plugins import is_reference
from task.data.holdout import Fold
from task.data.named.catalog import DATASETS
from task.data.samples import ALL_COLUMNS, ReadOptions
from task.data.spec import ObjectiveName
from task.data.tuning import Tuning

_COLUMN, _COLUMNS = "a column's name", "column names such as age,zip"
_ONE_KIND = "A column can be only one of numeric, categorical and text."


def _pairs(text: str) -> str:
    split_pairs(text)
    return text


def _weights(text: str) -> str:
    weights = parse_class_weights(text)
    if weights != "balanced" and not all(0 < weight < math.inf for weight in weights.values()):
        raise ValueError("a weight must be positive")
    return text


def _fold(text: str) -> str:
    return str(Fold.parse(text)) if text else text


def _code(text: str) -> str:
    if text and not is_reference(text):
        raise ValueError("it names no function")
    return text


def known_encoding(text: str) -> str:
    """Return the text if it is empty or names an encoding. Raises `ValueError`."""
    if text and webencodings.lookup(text) is None:
        raise ValueError("it names no encoding")
    return text


def _codes(text: str) -> str:
    parse_missing_values(text)
    return text


def parse_missing_values(text: str) -> dict[str, tuple[str, ...]]:
    """Read `-999,cholesterol=0` as the codes by column. Raises `ValueError`."""
    found: dict[str, tuple[str, ...]] = {}
    for item in split_list(text):
        if "=" not in item:
            name, codes = ALL_COLUMNS, [item]
        else:
            column, code = split_list(item, "=")
            name, codes = column_key(column), [code]
            if code.startswith("[") and code.endswith("]"):  # A list in a TOML table.
                codes = [each.strip("'") for each in split_list(code[1:-1])]
        found[name] = (*found.get(name, ()), *codes)
    return found


def parse_class_weights(text: str) -> Literal["balanced"] | dict[str, float]:
    """Return the weights by name, of which `none` has none."""
    if text in ("none", "balanced"):
        return "balanced" if text == "balanced" else {}
    return {name: float(weight) for name, weight in split_pairs(text).items()}


class JobSettings(Section):
    algorithm: str = setting(
        "flayer",
        "The algorithm.",
        form="fednova, flayer, flayer-nova, fedavg, fedprox, fedadam, fedyogi, fedadagrad, "
        "scaffold, feddyn, fedavg-ft, fedper, fedrep, fedbn, fedala, feddbe, ditto, local, pooled, "
        "module:Class or file.py:Class",
    )
    model: str = setting(
        "cnn",
        "The model.",
        auto="cnn for images, fasttext for text, else mlp.",
        form="linear, mlp, cnn, resnet18, vgg11, fasttext, timm:NAME, hf:NAME, a pretrained "
        "model's folder, module:factory or file.py:factory",
    )
    task: Annotated[str, AfterValidator(_code)] = setting(
        "",
        "Your own data sets, model, loss and metrics.",
        form="module:function or file.py:function",
    )
    freeze: str = setting(
        "",
        "What does not train, and is not sent each round.",
        form="base (all but the head), or module names such as conv1,layer1",
    )
    lora_rank: int = setting(
        0, "Train the head and low-rank adapters of this rank, and freeze the rest.", ge=0, le=1024
    )
    class_weights: Annotated[str, AfterValidator(_weights)] = setting(
        "none",
        "Each class's weight in the loss. balanced goes by each client's own counts.",
        form="none, balanced or weights such as yes=8,no=1",
    )
    init_weights: str = setting(
        "", "Starting weights, instead of random ones.", form="a .safetensors file"
    )
    public_data: str = setting(
        "",
        "Samples that anyone may see, to take the classes, categories and scales from. No client "
        "is then asked for a summary.",
        form="a file or folder like a client's",
    )
    augment: Literal["none", "crop-flip"] = setting(
        "none", "Random changes to training images.", auto="crop-flip for vgg11 on cifar10."
    )
    rounds: int = setting(20, "How many rounds to train.", auto="by data set.", ge=1)
    threads: int = setting(1, "Torch threads per client. The weights depend on it.", ge=1, le=256)
    tracker: Literal["none", "tensorboard"] = setting(
        "none", "Also log each round for this tool, in the run directory."
    )

    @property
    def tuning(self) -> Tuning:
        return Tuning(freeze=tuple(split_list(self.freeze)), lora_rank=self.lora_rank)


class ReadingSettings(Section):
    """How data is read, in a simulation and at every site alike."""

    objective: ObjectiveName | None = setting(
        None,
        "What the model learns.",
        auto="survival with time-column, multi-label with several label columns, regression for "
        "numbers that are too many to be classes, else classes.",
    )
    label_column: str = setting(
        "",
        "The column with the label; for survival, with the event. Without it, one called label, "
        "class or target.",
        form="a column's name, or several for multi-label",
    )
    time_column: str = setting(
        "", "For survival: the time to the event, or to the end of follow-up.", form=_COLUMN
    )
    positive_class: str = setting(
        "",
        "The class that sensitivity, specificity, F1 and AUC are about; for survival, the label "
        "of an event. Without it, the second of two classes.",
        form="a class's name",
    )
    label_map: Annotated[str, AfterValidator(_pairs)] = setting(
        "", "New names for labels, which can merge them.", form="pairs such as 0=no,1=yes,2=yes"
    )
    column_names: str = setting("", "The header of a table that has none.", form=_COLUMNS)
    sheet: str = setting(
        "", "Which sheet of an .xlsx or .ods file to read.", form="a sheet's name or number"
    )
    group_column: str = setting(
        "",
        "Rows that share its value, such as a patient's, are held out together, unless it is none.",
        auto="an identifier that recurs, or for images a recurring stem of the files' names.",
        form="a column's name, auto or none",
    )
    order_column: str = setting(
        "", "A date or a number. The latest rows by it are held out.", form=_COLUMN
    )
    encoding: Annotated[str, AfterValidator(known_encoding)] = setting(
        "utf-8",
        "The encoding of a text table that has no byte-order mark.",
        form="an encoding's name, such as utf-8, windows-1252, iso-8859-2 or shift_jis",
    )
    missing_values: Annotated[str, AfterValidator(_codes)] = setting(
        "",
        "Codes that stand for a missing value, in every column or in one.",
        form="values such as -999,9999, or pairs such as cholesterol=0",
    )
    accept_checks: str = setting(
        "", "Columns that are right as they are, though a check would stop the run.", form=_COLUMNS
    )
    absent_columns: Literal["refuse", "missing"] = setting(
        "refuse", "Whether a table that lacks a column is refused, or has it missing in every row."
    )
    ignore_columns: str = setting("", "Columns to leave out.", form=_COLUMNS)
    numeric_columns: str = setting(
        "", "Columns to read as numbers, whatever they look like.", form=_COLUMNS
    )
    categorical_columns: str = setting("", "Columns to read as categories.", form=_COLUMNS)
    text_columns: str = setting("", "Columns to read as text.", form=_COLUMNS)
    decimal: Literal["detect", "point", "comma"] = setting("detect", "A table's decimal mark.")
    image_size: int | None = setting(
        None,
        "Images are resized to a square with this side.",
        auto="their commonest size, up to 64 pixels a side.",
        ge=4,
        le=4096,
    )
    test_fraction: float = setting(
        0.25, "The share that a client holds out, unless it has test samples.", ge=0, lt=1
    )

    @property
    def named_group_column(self) -> str | None:
        """The column that group-column names, or `None` for auto and none."""
        name = column_key(self.group_column)
        return None if name in ("", "auto", "none") else name

    def options(self, client_column: str = "") -> ReadOptions:
        kinds: dict[str, Any] = {}
        for kind in ("numeric", "categorical", "text"):
            for name in split_list(getattr(self, f"{kind}_columns")):
                if kinds.setdefault(column_key(name), kind) != kind:
                    raise SettingsError(_ONE_KIND)
        if self.objective == "survival" and not self.time_column:
            raise SettingsError("objective survival needs time-column.")
        if self.time_column and self.objective not in (None, "survival"):
            raise SettingsError(f"time-column is for survival, and objective is {self.objective}.")
        return ReadOptions(
            **label_options(self.label_column),
            objective="survival" if self.time_column else self.objective,
            time_column=column_key(self.time_column) or None,
            positive_class=self.positive_class or None,
            label_map=split_pairs(self.label_map),
            column_names=tuple(split_list(self.column_names)),
            sheet=self.sheet or None,
            client_column=column_key(client_column) or None,
            group_column=self.named_group_column,
            splits_by_row=column_key(self.group_column) == "none",
            order_column=column_key(self.order_column) or None,
            absent_columns=self.absent_columns,
            ignore_columns=tuple(map(column_key, split_list(self.ignore_columns))),
            kinds=kinds,
            decimal=None if self.decimal == "detect" else self.decimal,
            encoding=None if self.encoding in ("", "utf-8") else self.encoding,
            missing_values=parse_missing_values(self.missing_values),
            accepted_columns=tuple(map(column_key, split_list(self.accept_checks))),
        )


def label_options(text: str) -> dict[str, Any]:
    """Return the `ReadOptions` for label-column. Only the table can say if a comma parts names."""
    names = tuple(map(column_key, split_list(text)))
    if len(names) > 1:
        return {"label_column": column_key(text), "label_columns": names}
    return {"label_column": names[0] if names else None, "label_columns": ()}


class SplitSettings(Section):
    """How one data set becomes the data of many clients. Sites bring their own instead."""

    dataset: str = setting("digits", "The data.", form=f"{', '.join(DATASETS)}, a path or hf:NAME")
    data_dir: str = setting(
        "~/.cache/novalayer", "Where a named data set's files are, or go.", form="a folder"
    )
    max_samples: int | None = setting(None, "Use a random subset of this size.", auto="all.", ge=2)
    clients: int = setting(
        20,
        "How many clients share the data.",
        auto="by data set; under plain `flwr run`, the federation's size.",
        ge=1,
    )
    partition: Literal["dirichlet", "iid", "classes", "natural"] = setting(
        "dirichlet",
        "How samples are dealt to clients.",
        auto="natural where the data names its clients, dirichlet for a named data set or with "
        "alpha, else iid.",
    )
    alpha: float = setting(
        0.1, "The Dirichlet concentration: smaller is more skewed.", gt=0, le=1e6
    )
    classes_per_client: int = setting(2, "How many classes each client holds.", ge=1)
    client_column: str = setting("", "The column that names each row's client.", form=_COLUMN)
    test_set: Literal["clients", "central"] = setting(
        "clients",
        "Score on what each client holds out of the pooled data, or on the data's own test set.",
        auto="central for your own data with a test part and for vgg11 on cifar10.",
    )
    fold: Annotated[str, AfterValidator(_fold)] = setting(
        "",
        "Each client holds out this one of its folds. `compare --folds` runs them all.",
        form="a fold and their count, such as 2/5, with up to 100 folds",
    )

    def unused(self) -> dict[str, str]:
        owners = {"alpha": "dirichlet", "classes-per-client": "classes", "client-column": "natural"}
        unused = {
            name: f"it belongs to partition {owner}, and partition is {self.partition}"
            for name, owner in owners.items()
            if owner != self.partition
        }
        if self.partition == "natural":
            unused |= dict.fromkeys(("test-set", "max-samples"), "partition is natural")
        if self.dataset not in DATASETS:
            unused["data-dir"] = "dataset is not one of the named data sets"
        return unused


class MachineSettings(Section):
    """What a simulation runs on. Sites choose for themselves."""

    device: str = setting(
        "auto",
        "Where clients train.",
        auto="a CUDA GPU when there is one that works.",
        form="auto or a torch device such as cpu, cuda or cuda:1",
        pattern=r"^[a-z]+(:[0-9]+)?$",
    )
    workers: int | None = setting(
        None,
        "Clients that train at once.",
        auto="as many as cores and memory allow.",
        ge=1,
        le=10_000,
    )
