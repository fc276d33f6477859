"""The server's side: each strategy starts as any other Flower strategy does."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from myapp.task import make_model
from novalayer import FLAYER, FedNova

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    rounds = int(context.run_config["rounds"])
    for strategy in (FedNova(lr=0.05, local_epochs="1..3", momentum=0.5), FLAYER(lr=0.1)):
        result = strategy.start(grid, ArrayRecord(make_model().state_dict()), num_rounds=rounds)
        accuracy = result.evaluate_metrics_clientapp[rounds]["personal_accuracy"]
        print(f"{type(strategy).__name__} reached {accuracy:.3f}")
