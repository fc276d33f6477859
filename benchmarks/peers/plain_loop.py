"""FedAvg's training as one sequential PyTorch loop, with no evaluation and no messages."""

from pathlib import Path

import torch
import typer
from torch.nn import functional

from benchmarks.peers.common import BATCH_SIZE, RATES, client_samples, mark, usual_model


def main(data: Path, log: Path, name: str, clients: int, rounds: int) -> None:
    shares = [client_samples(data, client) for client in range(clients)]
    total = sum(len(labels) for _, labels in shares)
    model = usual_model(name)
    optimiser = torch.optim.SGD(model.parameters(), RATES[name])
    shared = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    mark(log)
    for _ in range(rounds):
        mean = {key: torch.zeros_like(tensor) for key, tensor in shared.items()}
        for inputs, labels in shares:
            model.load_state_dict(shared)
            for rows in torch.randperm(len(labels)).split(BATCH_SIZE):
                optimiser.zero_grad()
                functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
                optimiser.step()
            for key, tensor in model.state_dict().items():
                mean[key].add_(tensor, alpha=len(labels) / total)
        shared = mean
        mark(log)


if __name__ == "__main__":
    typer.run(main)
