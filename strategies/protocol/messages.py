"""What the server and a client say to each other, apart from tensors."""

from enum import IntEnum
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from strategies.algorithm import Details
from strategies.settings.schema import Scalar
from task.data.agreement import Summary
from task.data.client_data import Name
from task.data.samples import ReadOptions
from task.data.spec import DataSpec

PROTOCOL = 1

DESCRIBE = "query.describe"
JOIN = "query.join"
TRAIN = "train"
UPLOAD = "train.upload"
EVALUATE = "evaluate"

# Where simulated clients find their samples and keep their state, in the run directory.
SAMPLES_FOLDER, CLIENTS_FOLDER = "scratch", "clients"

_LONGEST_TEXT = 2000


class Failure(IntEnum):
    """The codes of our error replies. Flower's own are below 100."""

    REFUSED = 100
    RAISED = 101
    MACHINE = 102
    """The node's disk or memory gave out, which says nothing about the client."""


def plain_text(text: str) -> str:
    """Make a peer's words safe to print: one short line with no control characters."""
    line = "".join(c if c.isprintable() else " " for c in text[:_LONGEST_TEXT])
    return " ".join(line.split())


Text = Annotated[str, AfterValidator(plain_text)]
Count = Annotated[int, Field(ge=0, lt=2**48)]


class Header(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, ser_json_inf_nan="constants"
    )


class Stamp(Header):
    """Identifies one round of one attempt at a run."""

    run: Name
    attempt: Count
    nonce: Name
    round: Count

    @property
    def token(self) -> str:
        """The name of what a client stores in this round. Tokens sort by age."""
        return f"{self.attempt:06d}-{self.round:08d}-{self.nonce}"


class Instruction(Header):
    stamp: Stamp
    algorithm: str
    settings: dict[str, Scalar]
    seconds: float | None = None
    """How long the handler may take."""
    version: Name | None = None
    """The client state to start from."""
    keep: tuple[Name, ...] = ()
    """The client states that a checkpoint may still name."""
    of_weights: bool = False
    """Whether the server takes the upload for weights, and so decodes it against the model."""
    score: bool = False
    final: bool = False


class TaskConfig(Header):
    """What the built-in ServerApp adds, so that the built-in ClientApp can build its task."""

    model: str = ""
    spec: DataSpec | None = None
    reading: ReadOptions = ReadOptions()
    seed: int = 0
    test_fraction: float = 0.0
    augment: bool = False
    threads: int = 1
    export_facts: dict[str, Scalar] = {}
    """What a site stores beside the final model, for `export`."""
    run_directory: str | None = None
    """Only for simulated clients, as is `device`. A site decides these for itself."""
    device: str = "auto"


class Identity(Header):
    name: Name
    """The site's name, or the client id where there is no site."""
    simulated: bool
    federation_size: Count | None


class NodeInfo(Identity):
    """A node's answer before the model is known."""

    summary: Summary | None = None
    device: Text | None = None


class ClientInfo(Identity):
    """What the server learns once, when a client joins."""

    client: Name
    samples: Count
    test_samples: Count
    device: Text
    tensors: str
    """A digest of the model's names, shapes and dtypes."""
    buffers: tuple[str, ...]
    private: tuple[str, ...] = ()
    note: Text = ""
    label_counts: tuple[Count, ...] | None = None


class Training(Header):
    samples: Count
    steps: Count
    loss: float
    scalars: dict[Name, float]
    details: Details
    has_state: bool


class Result(Header):
    loss: float
    accuracy: Annotated[float, Field(ge=0, le=1)] | None


class Scores(Header):
    samples: Count
    of_global: Result | None
    of_personal: Result


class Report(Header):
    stamp: Stamp
    client: Name
    device: Text = ""
    training: Training | None = None
    scores: Scores | None = None
