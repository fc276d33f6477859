"""What the server asks the nodes before it can build a model."""

from contextlib import closing

from flwr.app import RecordDict
from flwr.serverapp import Grid

from strategies.engine.canvass import Canvass
from strategies.protocol import DESCRIBE, Brief, Description
from strategies.settings.run import RunSettings
from strategies.settings.schema import split_list
from strategies.settings.training import TrainingSettings
from strategies.wire import CONFIG, BadMessageError, pack_header
from task.agreement import Summary, agree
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
            'List the ones to wait for: expected-sites="a,b,c".'
        )
    return answers[0]


def agree_on_data(grid: Grid, settings: RunSettings, brief: Brief, model: str | None) -> DataSpec:
    """Return the encoding that fits the data of all the expected sites."""
    sites, summaries = split_list(settings.training.expected_sites), dict[str, Summary]()

    def admit(_node: int, answer: Description) -> None:
        if answer.summary is None:
            raise BadMessageError("the run lists sites, but this federation is a simulation")
        summaries[answer.name] = answer.summary

    question, timeout = RecordDict({CONFIG: pack_header(brief)}), settings.training.join_timeout
    canvass = Canvass(grid, DESCRIBE, question, Description, admit=admit, timeout=timeout)
    with closing(canvass):
        canvass.wait_for(
            lambda: ", ".join(s for s in sites if s not in summaries) or None, required=sites
        )
    expected = {site: summaries[site] for site in sites}
    return agree(expected, model=model, image_size=settings.reading.image_size)
