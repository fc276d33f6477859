"""What the server asks the nodes before it can build a model."""

from contextlib import closing

from flwr.app import RecordDict

from strategies.engine.network import Network
from strategies.engine.query import NodeQuery
from strategies.protocol.messages import DESCRIBE, NodeInfo, TaskConfig
from strategies.protocol.reasons import BadMessageError
from strategies.protocol.wire import CONFIG, pack_header
from strategies.settings.schema import split_list
from strategies.settings.training import TrainingSettings
from task.common.errors import SettingsError
from task.data.agreement import Summary


def probe_simulation(network: Network, settings: TrainingSettings, device: str) -> NodeInfo:
    """Ask one node for the federation's size and the device. Flower's list may be partial."""
    answers: dict[int, NodeInfo] = {}
    question = RecordDict({CONFIG: pack_header(TaskConfig(device=device))})
    timeout = settings.join_timeout
    query = NodeQuery(network, DESCRIBE, question, NodeInfo, answers.__setitem__, timeout, True)
    with closing(query):
        query.wait_for(lambda: None if answers else "every node", required=None, at_most=1)
    [node] = answers.values()
    if not node.simulated:
        raise SettingsError(
            f"This federation has real sites, such as {node.name}. "
            'List the ones to wait for: expected-sites="a,b,c".'
        )
    return node


def site_summaries(
    network: Network, settings: TrainingSettings, config: TaskConfig
) -> dict[str, Summary]:
    """Return what each of the expected sites says of its data."""
    sites = split_list(settings.expected_sites)
    summaries: dict[str, Summary] = {}

    def admit(_node: int, answer: NodeInfo) -> None:
        if answer.summary is None:
            raise BadMessageError("the run lists sites, but this federation is a simulation")
        summaries[answer.name] = answer.summary

    def missing() -> str | None:
        return ", ".join(site for site in sites if site not in summaries) or None

    question = RecordDict({CONFIG: pack_header(config)})
    query = NodeQuery(network, DESCRIBE, question, NodeInfo, admit, settings.join_timeout)
    with closing(query):
        query.wait_for(missing, required=sites)
    return {site: summaries[site] for site in sites}
