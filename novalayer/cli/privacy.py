"""The `deploy` commands for a site's secure sums and its privacy budget."""

from typing import Annotated

from typer import Argument

from client_app.ledger import LEDGER_FOLDER, Ledger
from client_app.policy import Policy
from novalayer.cli.site import SiteArgument, StateOption, opened
from novalayer.launch.display import say
from task.common import list_few
from task.training.private.accountant import epsilon_of


def roster(
    folder: SiteArgument,
    lines: Annotated[
        list[str] | None,
        Argument(metavar="[LINE|FILE]...", help="The other sites' lines, or files that hold them."),
    ] = None,
) -> None:
    """Print this site's signing key, or pin those of the sites that it may sum securely with."""
    from novalayer.deploy.roster import own_line, pin

    kit = opened(folder, None, None)
    if lines:
        say(f"This site joins secure sums with {list_few(pin(kit, lines)) or 'nobody'}.")
        return
    say(own_line(kit))
    pinned = list_few(sorted(kit.config.policy.roster)) if kit.config.policy else ""
    advice = "Give that line to the other sites, and not through the server's operator."
    say(f"{advice} Pinned here: {pinned or 'nobody'}.", on_stderr=True)


def ledger(folder: SiteArgument, state_dir: StateOption = None) -> None:
    """Show the ε that each run with DP has spent on this site's data, and all of them together."""
    kit = opened(folder, None, state_dir)
    policy = kit.config.policy or Policy()
    runs = Ledger(kit.state_dir / LEDGER_FOLDER / kit.config.name).runs()
    for run, charges in runs.items():
        steps = sum(charge.steps for charge in charges)
        say(f"{run}  ε {epsilon_of(charges, policy.dp_delta):.3f}  {steps:,} steps")
    total = epsilon_of((charge for own in runs.values() for charge in own), policy.dp_delta)
    limit = f"of a budget of {policy.dp_budget:g}" if policy.dp_budget else "with no budget"
    say(f"Spent in all: ε {total:.3f} at δ {policy.dp_delta:g}, {limit}.")
    say("Runs without DP are not in this ledger, and no ε covers them.")
