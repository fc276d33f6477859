"""The `partition` command."""

from pathlib import Path
from typing import Annotated

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Context, Option

from novalayer.cli.options import ConfigArgument, flag_values
from novalayer.launch.display import say
from novalayer.settings_file import with_file
from server_app.run.directory import refuse_if_used
from server_app.split_data import SplitData
from strategies.settings.job import ReadingSettings, SplitSettings
from task.common import SettingsError

SETTINGS = (*SplitSettings.declarations(), *ReadingSettings.declarations(), "model", "seed")

_MOST_ROWS = 50
_MOST_CLASSES = 4


def partition(
    context: Context,
    config: ConfigArgument = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write one folder per client into DIR.")
    ] = None,
) -> None:
    """Show the split that `run` would use, or write it as one folder per site."""
    flags = flag_values(context)
    unused = flags.keys() - set(SETTINGS)
    if unused:
        raise SettingsError(f"{min(unused)} would be ignored: it has no bearing on the split.")
    given = {name: value for name, value in with_file(config, flags).items() if name != "out"}
    if out:
        refuse_if_used(out)
    data = SplitData.load(given | {"expected-sites": ""})

    table = Table("Client", "Train", "Held out", "Largest classes", box=None)
    names = data.spec.classes
    for client, share in data.clients():
        if out:
            share.save(out / client)
        if table.row_count < _MOST_ROWS:
            counts = np.array(share.label_counts())
            largest = [i for i in np.argsort(-counts, kind="stable")[:_MOST_CLASSES] if counts[i]]
            mix = ", ".join(f"{names[i]} ({counts[i] / counts.sum():.0%})" for i in largest)
            table.add_row(client, str(counts.sum()), str(len(share.test[1])), Text(mix))
    say(data.spec.sentence())
    Console().print(table)
    if len(data.ids) > _MOST_ROWS:
        say(f"... and {len(data.ids) - _MOST_ROWS} more clients.")
    if out:
        say(f"Wrote {len(data.ids)} folders to {out.resolve()}. Give each site one as its --data.")
