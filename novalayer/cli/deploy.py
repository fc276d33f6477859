"""The `deploy` commands."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from novalayer.cli.options import ConfigArgument, OutOption, flag_values, with_settings
from novalayer.deploy import server as servers
from novalayer.deploy.kit import CONTROL_PORT, ServerKit, SiteKit, create_federation
from novalayer.deploy.site import run_site
from novalayer.deploy.submit import submit as submit_run
from novalayer.deploy.wording import typed
from novalayer.launch.display import say
from novalayer.settings_file import take_out, with_file
from strategies.run_settings import SIMULATION_ONLY, all_declarations
from strategies.settings.schema import split_list
from task.common import NovalayerError

app = Typer(no_args_is_help=True, help="Set up and run a federation across machines.")

ServerArgument = Annotated[Path, Argument(metavar="SERVER-DIR", help="The server's folder.")]
NameArgument = Annotated[str, Argument(metavar="NAME", help="The site's name.")]
InsecureOption = Annotated[
    bool, Option("--insecure", help="Do without TLS and keys. For trials only.")
]


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where the folders go.")],
    server: Annotated[str, Option(metavar="HOST[:PORT]", help="Where the sites find the server.")],
    sites: Annotated[str, Option(metavar="A,B,C", help="The sites' names.")],
    control_port: Annotated[
        int, Option(min=1, max=65535, help="The Control API's port, on loopback.")
    ] = CONTROL_PORT,
    insecure: InsecureOption = False,
) -> None:
    """Write one folder for the server and one per site, each with only its own secrets."""
    names = split_list(sites)
    kit = create_federation(folder, server, names, control_port=control_port, insecure=insecure)
    home = folder / "server"
    say(f"1. On {kit.config.host}, start the server: {typed('sh', home / 'start.sh')}")
    say(f"2. Send each site its own folder from {folder / 'sites'}, and delete your copy.")
    say("3. At each site, in that folder: sh start.sh --data PATH")
    say(f"4. On the server: {typed('novalayer', 'deploy', 'submit', home)} --label-column COLUMN")
    say("COLUMN is the column to predict. Leave that flag out if the data is not a table.")


@app.command()
def server(
    folder: ServerArgument,
    listen: Annotated[
        str, Option(metavar="IP", help="The address that faces the sites.")
    ] = "0.0.0.0",
    insecure: InsecureOption = False,
) -> None:
    """Start the server, until Ctrl-C."""
    kit = ServerKit.open(folder)
    kit.config.check_security(insecure)
    servers.serve(kit, listen)


@app.command()
def site(
    folder: Annotated[Path, Argument(metavar="SITE-DIR", help="This site's folder.")],
    data: Annotated[Path | None, Option(metavar="PATH", help="This site's data.")] = None,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Where its models and state are kept.")
    ] = None,
    device: Annotated[str | None, Option(help="auto, or a torch device.")] = None,
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="Its label's column, if that is not the run's.")
    ] = None,
    share_label_counts: Annotated[
        bool, Option("--share-label-counts", help="Tell the server how many of each class.")
    ] = False,
    local_port: Annotated[
        int | None, Option(min=1, max=65535, help="The SuperNode's port on loopback.")
    ] = None,
    insecure: InsecureOption = False,
) -> None:
    """Start a site on its own data, until Ctrl-C. Flags override its site.toml."""
    kit = SiteKit.open(folder)
    kit.config.check_security(insecure)
    flags = {
        "data": data and str(data.expanduser().resolve()),
        "state_dir": state_dir and str(state_dir.expanduser().resolve()),
        "device": device,
        "label_column": label_column,
        "share_label_counts": share_label_counts,
    }
    config = kit.config.model_copy(update={name: value for name, value in flags.items() if value})
    run_site(replace(kit, config=config), local_port)


@app.command(cls=with_settings(all_declarations().keys() - set(SIMULATION_ONLY)))
def submit(
    context: Context, folder: ServerArgument, config: ConfigArgument = None, out: OutOption = None
) -> None:
    """Run a job on the sites and follow it. Ctrl-C stops the run."""
    given = with_file(config, flag_values(context))
    # A simulation's config.toml has no deadline, and sites need one.
    from_simulation = "clients" in given and given.get("round-timeout") == 0
    if from_simulation and "round-timeout" not in flag_values(context):
        del given["round-timeout"]
    out = take_out(given, out)
    submit_run(ServerKit.open(folder), given, out)


@app.command()
def status(folder: ServerArgument) -> None:
    """Show which sites are connected, and which runs are active."""
    kit = ServerKit.open(folder)
    for name, state in sorted(servers.site_statuses(kit).items()):
        say(f"{name}: {state}")
    runs = [f"Run {run} is {state}." for run, state in servers.active_runs(kit).items()]
    say("\n".join(runs) or "No run is active.")


@app.command()
def stop(
    folder: ServerArgument,
    run: Annotated[str | None, Argument(help="Its id, if several runs are active.")] = None,
) -> None:
    """Stop a run. `novalayer resume` can continue it."""
    kit = ServerKit.open(folder)
    active = list(servers.active_runs(kit))
    if not active:
        raise NovalayerError("No run is active.")
    if run not in active and (run or len(active) > 1):
        raise NovalayerError(f"Name one of the active runs: {', '.join(active)}.")
    kit.control.flwr("stop", run or active[0])
    say(f"Stopped run {run or active[0]}.")


@app.command()
def add_site(
    folder: ServerArgument,
    name: NameArgument,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Its folder. The default is ../sites/NAME.")
    ] = None,
) -> None:
    """Add a site. It can connect at once, also in the middle of a run."""
    kit = ServerKit.open(folder)
    out = out or kit.folder.parent / "sites" / name
    kit.add_site(name, out)
    if kit.control.is_listening():
        servers.register(kit, name)
    say(f"Send {out} to {name}, and delete your copy.")


@app.command()
def revoke(folder: ServerArgument, name: NameArgument) -> None:
    """Withdraw a site's key. If the site is connected, it is cut off."""
    servers.revoke_site(ServerKit.open(folder), name)
    say(f"The key of {name} is no longer accepted.")
