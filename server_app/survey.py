"""What the server asks the nodes before it can build a model."""

from contextlib import closing

from flwr.app import RecordDict
from flwr.serverapp import Grid

from strategies.engine.query import NodeQuery
from strategies.protocol.messages import DESCRIBE, NodeInfo, TaskConfig
from strategies.protocol.wire import CONFIG, BadMessageError, pack_header
from strategies.run_settings import RunSettings
from strategies.settings.schema import split_list
from strategies.settings.training import TrainingSettings
from task.common.errors import SettingsError
from task.data.agreement import Summary, agree
from task.data.spec import DataSpec


def probe_simulation(grid: Grid, settings: TrainingSettings, device: str) -> NodeInfo:
    """Ask one node for the federation's size and the device. `get_node_ids` may be partial."""
    answers: list[NodeInfo] = []
    query = NodeQuery(
        grid,
        DESCRIBE,
        RecordDict({CONFIG: pack_header(TaskConfig(device=device))}),
        NodeInfo,
        admit=lambda _node, answer: answers.append(answer),
        timeout=settings.join_timeout,
        simulated=True,
    )
    with closing(query):
        query.wait_for(lambda: None if answers else "every node", required=None, at_most=1)
    if not answers[0].simulated:
        raise SettingsError(
            f"This federation has real sites, such as {answers[0].name}. "
            'List the ones to wait for: expected-sites="a,b,c".'
        )
    return answers[0]


def agree_on_data(
    grid: Grid, settings: RunSettings, task_config: TaskConfig, model: str | None
) -> DataSpec:
    """Return the encoding that fits the data of all the expected sites."""
    sites, summaries = split_list(settings.training.expected_sites), dict[str, Summary]()

    def admit(_node: int, answer: NodeInfo) -> None:
        if answer.summary is None:
            raise BadMessageError("the run lists sites, but this federation is a simulation")
        summaries[answer.name] = answer.summary

    question, timeout = (
        RecordDict({CONFIG: pack_header(task_config)}),
        settings.training.join_timeout,
    )
    query = NodeQuery(grid, DESCRIBE, question, NodeInfo, admit=admit, timeout=timeout)
    with closing(query):
        query.wait_for(
            lambda: ", ".join(s for s in sites if s not in summaries) or None, required=sites
        )
    expected = {site: summaries[site] for site in sites}
    return agree(expected, model=model, image_size=settings.reading.image_size)
