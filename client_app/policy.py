"""What a site allows. It is in the site's own file, and nothing in a message changes it."""

from pathlib import Path
from typing import Self

from flwr.app import Context
from pydantic import BaseModel, ConfigDict, Field

from strategies.settings.schema import flat_name
from task.common import RefusalError
from task.data.summary import FEWEST_ROWS

POLICY, APPROVED_FOLDER = "policy", "approved-dir"
"""The node config's keys, for the policy as JSON and for the copies of approved files."""
RUN_ID = "[0-9a-f]{16}"


class PolicyError(RefusalError):
    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(f"the rule `{rule}` of its policy refuses this: {reason}")


class Policy(BaseModel):
    """The table `[policy]` of `site.toml`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=flat_name,
        validate_by_name=True,
        allow_inf_nan=False,
    )

    approved: tuple[str, ...] = ()
    """Each is `sha256:DIGEST` for a file, a module, or a pretrained model. `:name` may follow
    the first two, to approve that name alone."""
    allowed_columns: tuple[str, ...] | None = None
    fewest_samples: int = Field(FEWEST_ROWS, ge=FEWEST_ROWS)
    share_histograms: bool = False
    """Whether scores come with the histograms behind the plots, whose bins may hold one sample."""
    max_memory_gb: float | None = Field(None, gt=0)
    max_disk_gb: float | None = Field(None, gt=0)
    max_minutes: float | None = Field(None, gt=0)

    @classmethod
    def of(cls, context: Context) -> Self:
        return cls.model_validate_json(str(context.node_config[POLICY]))

    def node_config(self, approved_folder: Path) -> dict[str, str]:
        return {POLICY: self.model_dump_json(), APPROVED_FOLDER: str(approved_folder)}
