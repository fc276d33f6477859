"""What the server asks the nodes before it can build a model."""

from collections import Counter
from contextlib import closing

from flwr.app import RecordDict
from flwr.serverapp import Grid

from strategies.engine.canvass import Canvass
from strategies.engine.failures import RunError
from strategies.protocol import DESCRIBE, Brief, Description
from strategies.settings.schema import split_list
from strategies.settings.training import TrainingSettings
from strategies.wire import CONFIG, BadMessageError, pack_header
from task.errors import SettingsError
from task.samples import DataSpec


def probe_simulation(grid: Grid, settings: TrainingSettings, device: str) -> Description:
    """Ask one node for the federation's size and the device. `get_node_ids` may be partial."""
    answers: list[Description] = []
    canvass = Canvass(
        grid,
        DESCRIBE,
        RecordDict({CONFIG: pack_header(Brief(device=device))}),
        Description,
        admit=lambda _node, answer: answers.append(answer),
        timeout=settings.join_timeout,
        simulated=True,
    )
    with closing(canvass):
        canvass.wait_for(lambda: None if answers else "every node", required=None, at_most=1)
    if not answers[0].simulated:
        raise SettingsError(
            f"This federation has real sites, such as {answers[0].name}. "
            'List the ones to wait for: sites="a,b,c".'
        )
    return answers[0]


def agree_on_data(grid: Grid, settings: TrainingSettings) -> DataSpec:
    """Return the description of the data that the expected sites share."""
    sites, specs = split_list(settings.sites), dict[str, DataSpec]()

    def admit(_node: int, answer: Description) -> None:
        if answer.spec is None:
            raise BadMessageError("the run lists sites, but this federation is a simulation")
        specs[answer.name] = answer.spec

    question = RecordDict({CONFIG: pack_header(Brief(device="cpu"))})
    canvass = Canvass(
        grid, DESCRIBE, question, Description, admit=admit, timeout=settings.join_timeout
    )
    with closing(canvass):
        canvass.wait_for(
            lambda: ", ".join(s for s in sites if s not in specs) or None, required=sites
        )
    [(commonest, _)] = Counter(specs[site] for site in sites).most_common(1)
    misfits = {site: why for site in sites if (why := commonest.difference(specs[site]))}
    if misfits:
        lines = (f"The data of {site} does not fit: {why}." for site, why in misfits.items())
        raise RunError("\n".join(lines))
    return commonest
