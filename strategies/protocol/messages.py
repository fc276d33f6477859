"""What the server and a client say to each other, apart from tensors."""

import math
from collections.abc import Collection
from enum import IntEnum
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field

from strategies.protocol.header import Count, Header, Stamp, Text
from strategies.protocol.reasons import BadMessageError, Cause
from strategies.protocol.scores import ClientScores, ScoreRequest
from strategies.protocol.sums import Invitations, Offer, Purpose, SumAnswer, SumRequest
from task.common.records import Name, optional
from task.config.flat_values import Scalar
from task.config.plan import FineTuning, Plan
from task.data.schema.data_summary import DataSummary
from task.data.schema.spec import DataSpec
from task.data.sources.options import ReadOptions

PROTOCOL = 4
"""The version of the messages. A server and its sites must have the same."""

# Flower's message types.
DESCRIBE = "query.describe"
JOIN = "query.join"
TRAIN = "train"
UPLOAD = "train.upload"
EVALUATE = "evaluate"
PROGRAM_STEP = "query.step"

_MAX_DETAILS = 10_000
_MAX_STEPS_PER_SECOND = 100_000


class Failure(IntEnum):
    """The codes of our error replies. Flower's own are below 100."""

    REFUSED = 100
    RAISED = 101
    MACHINE = 102
    """The node's disk or memory gave out, which says nothing about the client."""


Details = dict[str, float | list[float]]


class Instruction(Header):
    """The header of every request of a run. A client needs no memory of earlier ones."""

    stamp: Stamp
    algorithm: str
    settings: dict[str, Scalar]
    steps: tuple[str, ...] = ()
    """The names of the steps to run. The client chooses their order."""
    seconds: float | None = None
    """How long the handler may take."""
    version: Name | None = None
    """The client state to start from."""
    keep: tuple[Name, ...] = ()
    """The client states that a checkpoint may still name."""
    of_weights: bool = False
    """Whether the server takes the upload for weights, and so decodes it against the model."""
    frozen: str = ""
    """The digest of the frozen tensors that the model comes without."""
    on_test: bool = False
    """Whether the test samples are scored, though the run has validation samples."""
    sums: Invitations = optional({})
    """The secure sums that this message opens."""
    fewest_sites: Count = optional(0)
    """The lowest threshold of a secure sum that every site's policy accepts."""
    least_weight: float = optional(0.0)
    """A client with fewer samples counts as if it had so many. `Selection` says why."""
    sum_request: SumRequest | None = optional(None)
    """What the step `secure-sum` is to answer."""
    planned_rounds: Count = optional(0)
    """The rounds that `dp-epsilon` is spread over."""
    epsilon: float = optional(0.0)
    """What the client last said that the run had spent. A ledger with less has lost charges."""
    staleness: Count = optional(0)
    """In FedBuff, the rounds that have passed since this client was sent its model."""
    is_final: bool = optional(False)
    """Whether the model is the run's last."""
    scoring: ScoreRequest = optional(ScoreRequest())


class TaskConfig(Header):
    """What the built-in ServerApp sends, so that the built-in ClientApp can build its task."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    model: str = ""
    """A model, or the task where the spec's kind is `task`."""
    tuning: FineTuning = FineTuning()
    class_weights: str = "none"
    spec: DataSpec | None = None
    reading: ReadOptions = ReadOptions()
    seed: int = 0
    test_fraction: float = 0.0
    augment: bool = False
    threads: int = 1
    export_facts: dict[str, Scalar] = {}
    """What a site stores beside the final model, for `export`."""
    run_directory: str | None = None
    """Only for simulated clients, as are the next two. A site decides these for itself."""
    clients: int = 0
    device: str = "auto"
    # Its name on the wire enters the identity of a DP fit, which a resume must find again.
    uses_dp: Annotated[bool, Field(alias="is_private")] = optional(False)
    """Whether the run has DP, and so must not be told a summary of the data."""


class QueryError(Header):
    """The text of an error reply to a query, when the server cannot know the node's name yet."""

    name: Text
    text: Text


class Identity(Header):
    """How a node introduces itself."""

    name: Name
    """The site's name, or the client id where there is no site."""
    simulated: bool
    federation_size: Count | None


class NodeInfo(Identity):
    """A node's answer to `describe`, which comes before the model is known."""

    summary: DataSummary | None = None
    device: Text | None = None


class ClientInfo(Identity):
    """A client's answer to `join`: its samples, and how its algorithm sees the model."""

    client: Name
    samples: Count
    test_samples: Count
    device: Text
    tensors: str = ""
    """A digest of the model's names, shapes and dtypes."""
    buffers: tuple[str, ...] = ()
    private: tuple[str, ...] = ()
    """The tensors that stay at the client."""
    averaged: tuple[str, ...] = ()
    """The parameters that bypass normalisation and the server step."""
    frozen: tuple[str, ...] = ()
    frozen_digest: Text = ""
    """Of the values that the client has for those, without being sent any."""
    note: Text = ""
    blocks: tuple[Text, ...] = ()
    label_counts: tuple[Count, ...] | None = None
    checksum: Text = ""
    """Of a site's samples, as KEY-ID:DIGEST."""
    shares_histograms: bool = True
    has_few_test_samples: bool = optional(False)
    """Whether it has held-out samples, but too few to tell their number."""
    fewest_sites: Count = optional(0)
    """The lowest threshold of a secure sum that it joins."""


class TrainingReport(Header):
    """The result of the step `train`, apart from the update."""

    samples: Count
    steps: Count
    loss: float | None
    """`None` where it is withheld, or goes through a secure sum."""
    scalars: dict[Name, float]
    details: Details
    has_state: bool

    def check(self, samples: int, plan: Plan, scalars: Collection[str]) -> None:
        """Refuse what a client with so many `samples` cannot have done under `plan`."""
        if self.samples != samples:
            raise BadMessageError(f"it has {self.samples} samples, but joined with {samples}")
        if self.steps == 0:
            raise BadMessageError(f"it took no step: its {samples} samples fill no batch")
        planned = plan.total_steps(samples)
        if planned is None and self.steps > 1 + (plan.seconds or 0) * _MAX_STEPS_PER_SECOND:
            raise BadMessageError(f"{self.steps} steps cannot fit in {plan.seconds:g} s")
        if planned is not None and self.steps != planned:
            raise BadMessageError(f"it took {self.steps} steps instead of {planned}")
        if set(self.scalars) != set(scalars):
            raise BadMessageError(f"its scalars are not {list(scalars)}")
        if fault := self.fault_in_numbers():
            raise fault

    def fault_in_numbers(self) -> BadMessageError | None:
        """Return what is wrong with the loss or the details, if anything is."""
        if not math.isfinite(self.loss or 0):
            return BadMessageError("its training loss", Cause.NOT_FINITE)
        if self.details:
            details = np.hstack(list(self.details.values()))
            if details.size > _MAX_DETAILS or not np.isfinite(details).all():
                return BadMessageError("its details are too many, or not finite")
        return None


class Report(Header):
    """The header of a reply. It has a field for each kind of result that is not an array."""

    stamp: Stamp
    client: Name
    device: Text = ""
    training: TrainingReport | None = None
    scores: ClientScores | None = None
    offers: dict[Purpose, Offer] = optional({})
    answer: SumAnswer | None = optional(None)
    epsilon: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = optional(None)
    """What the run has spent at this client so far."""
