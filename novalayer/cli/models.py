"""The commands that work on trained models."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, echo

from novalayer.launch.display import say, showing_log
from novalayer.trained.export import find_weights, open_model
from novalayer.trained.model_file import refuse_to_overwrite
from task.common import SettingsError, column_key, write_atomically
from task.data.samples import ReadOptions

ModelArgument = Annotated[
    Path, Argument(metavar="MODEL", help="An exported file, or a run directory.")
]
ClientOption = Annotated[
    str | None, Option(metavar="ID", help="This client's personal model, not the global one.")
]
FileOption = Annotated[Path, Option(metavar="FILE", help="The .safetensors file to write.")]
CodeOption = Annotated[
    str | None, Option("--model", metavar="FILE.py:FACTORY", help="Your own model's code.")
]
DeviceOption = Annotated[str, Option(help="auto, or a torch device.")]
DecimalOption = Annotated[Literal["point", "comma"] | None, Option(help="A table's decimal mark.")]


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run directory, or a site's folder.")],
    out: FileOption,
    client: ClientOption = None,
) -> None:
    """Write a model with its class names and preprocessing, for plain PyTorch or `predict`."""
    trained = open_model(folder, client)
    trained.write(out)
    whose = "the global model" if client is None else f"the model of client {client}"
    say(f"Wrote {whose} after round {trained.card.round} to {out}")


def predict(
    model: ModelArgument,
    source: Annotated[
        Path, Argument(metavar="INPUT", help="An image, a folder of them, a table, .npz or .txt.")
    ],
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the CSV here.")] = None,
    client: ClientOption = None,
    code: CodeOption = None,
    decimal: DecimalOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Label new images, rows or texts, and print them as CSV."""
    from novalayer.trained.predict import predict_csv  # Its libraries are slow to import.

    if out:
        refuse_to_overwrite(out)
    with showing_log(on_stderr=True):
        trained = open_model(model, client)
        text = predict_csv(trained, source, code=code, device=device, decimal=decimal)
    if out:
        write_atomically(out, text.encode())
    else:
        echo(text, nl=False)


def adapt(
    model: ModelArgument,
    data: Annotated[str, Argument(metavar="DATA", help="The newcomer's labelled data.")],
    out: FileOption,
    epochs: Annotated[int, Option(min=1, help="Passes over the data.")] = 3,
    lr: Annotated[float | None, Option(help="The learning rate. The default is the run's.")] = None,
    test_fraction: Annotated[float, Option(min=0, max=0.9, help="The share to hold out.")] = 0.25,
    seed: Annotated[int, Option(min=0, help="The source of all randomness.")] = 0,
    label_column: Annotated[str | None, Option(metavar="NAME", help="If not the run's.")] = None,
    code: CodeOption = None,
    decimal: DecimalOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Make a model for a client that never took part, by a few epochs on its own data."""
    from novalayer.trained.adapt import adapt_model, read_split  # These are slow to import.
    from task.training.plan import Plan

    if lr is not None and not lr > 0:
        raise SettingsError(f"lr must be a number, above 0; got {lr}.")
    refuse_to_overwrite(out)
    trained = find_weights(model)
    label = column_key(label_column or "") or trained.card.label_column
    options = ReadOptions(label_column=label, decimal=decimal)
    train, test = read_split(trained.card.spec, data, options, seed, test_fraction)
    plan = Plan(lr=lr or trained.card.lr, batch_size=trained.card.batch_size, epochs=epochs)
    adapt_model(trained, trained.learner(code, device, train, test), plan, seed).write(out)
    say(f"Wrote {out}")
