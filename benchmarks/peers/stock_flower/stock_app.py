"""FedAvg in the manner of Flower's PyTorch quickstart, with no evaluation.

Its samples are ready-made tensors, which is faster than the quickstart's transforms. An `idle`
client sends the model straight back.
"""

from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.peers.common import BATCH_SIZE, FAILED, RATES, client_samples, mark, usual_model

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    arrays, count = message.content["arrays"], 1
    if not context.run_config["idle"]:
        model = usual_model("cnn")
        model.load_state_dict(arrays.to_torch_state_dict())
        folder, number = context.run_config["data"], context.node_config["partition-id"]
        samples = TensorDataset(*client_samples(Path(folder), number))
        optimiser = torch.optim.SGD(model.parameters(), RATES["cnn"])
        for inputs, labels in DataLoader(samples, BATCH_SIZE, shuffle=True):
            optimiser.zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
        arrays, count = ArrayRecord(model.state_dict()), len(samples)
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": count})})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    config, answered = context.run_config, []
    chosen = round(config["fraction"] * config["clients"])

    def count_replies(replies: list[RecordDict], _: str) -> MetricRecord:
        answered.append(len(replies))
        return MetricRecord()

    def mark_round(number: int, arrays: ArrayRecord) -> None:
        """Flower goes on without clients that fail, which would make for a quick round."""
        sound = answered == [chosen] * number
        mark(Path(config["log"]), 2 * chosen * arrays.count_bytes() if sound else FAILED)

    FedAvg(
        train_metrics_aggr_fn=count_replies,
        fraction_train=config["fraction"],
        fraction_evaluate=0.0,
        min_train_nodes=chosen,
        min_available_nodes=config["clients"],
    ).start(
        grid,
        ArrayRecord(usual_model("cnn").state_dict()),
        config["rounds"],
        evaluate_fn=mark_round,
    )
