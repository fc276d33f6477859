"""Connects a site to the server, waits for one that is absent, and explains a refusal."""

import time
from dataclasses import dataclass

from novalayer.adapter.about import MOST_AHEAD, MOST_BEHIND, About
from novalayer.adapter.fleet import Fleet, LinkError
from novalayer.deploy.certificates import key_fingerprint, public_line, read_node_key
from novalayer.deploy.kit import REQUEST, SiteKit
from novalayer.deploy.route import Route
from task.common import NovalayerError, log

RETRY_SECONDS = 2
_ONLINE_PATIENCE_SECONDS = 120
# A server that has just started is still registering its keys.
_KEY_PATIENCE_SECONDS, _QUIET_SECONDS = 30, 10
_STILL_ONLINE = (
    "The server counts this site as connected already. After a kill, it needs a minute to notice."
)


@dataclass(frozen=True)
class Greeting:
    about: About | None
    """`None` from a plain `flower-superlink`."""
    ahead: float = 0.0
    """The seconds by which this site's clock is ahead of the server's."""

    @property
    def clock_difference(self) -> str:
        side = "ahead of" if self.ahead > 0 else "behind"
        return f"{abs(self.ahead):.1f} s {side} the server's"

    @property
    def refuses_key(self) -> bool:
        return bool(self.about and not self.about.knows_key)

    def check_clock(self) -> None:
        if not -MOST_BEHIND < self.ahead < MOST_AHEAD:
            raise NovalayerError(
                f"This site's clock is {self.clock_difference}. Flower allows {MOST_AHEAD} s "
                f"ahead and {MOST_BEHIND} s behind. Synchronise both clocks."
            )


def open_fleet(kit: SiteKit, route: Route) -> Fleet:
    key = read_node_key(kit.key_file)
    return Fleet(kit.config.address, kit.ca_file.read_bytes(), key, route.proxy_url)


def greet(fleet: Fleet) -> Greeting:
    fleet.about()  # The first call includes the handshake, which would skew the clocks.
    asked = time.time()
    about = fleet.about()
    return Greeting(about, (asked + time.time()) / 2 - about.time) if about else Greeting(None)


def reach(kit: SiteKit, route: Route) -> tuple[Fleet, Greeting]:
    """Wait until the server answers. A wrong certificate or clock raises."""
    told = None
    while True:
        fleet = None
        try:
            route.probe(kit.ca_file)
            fleet = open_fleet(kit, route)
            greeting = greet(fleet)
            greeting.check_clock()
            return fleet, greeting
        except BaseException as error:
            if fleet:
                fleet.close()
            if not isinstance(error, LinkError):
                raise
            if told != str(error):
                log.info("Waiting for the server at %s: %s.", route, str(error).rstrip("."))
            told = str(error)
        time.sleep(RETRY_SECONDS)


def unknown_key(kit: SiteKit) -> str:
    fingerprint = key_fingerprint(public_line(read_node_key(kit.key_file).public_key()))
    return (
        f"The server does not know this site's key, {fingerprint}: it has not been admitted, was "
        "revoked, or is from another federation. The server's operator admits a site's request "
        "with `novalayer deploy admit`."
    )


class Refusals:
    """Decides for how long a site keeps trying while the server does not take its key."""

    def __init__(self, kit: SiteKit) -> None:
        self._kit = kit
        self._since: float | None = None
        self._has_warned = False

    def clear(self) -> None:
        self._since, self._has_warned = None, False

    def bear(self, greeting: Greeting, *, is_new: bool) -> None:
        """Wait a little, or raise if the refusal has lasted. A new site waits to be admitted."""
        is_online = bool(greeting.about and greeting.about.knows_key)
        is_waiting = is_new and not is_online and (self._kit.folder / REQUEST).exists()
        patience = _ONLINE_PATIENCE_SECONDS if is_online else _KEY_PATIENCE_SECONDS
        cause = unknown_key(self._kit)
        if greeting.about is None:
            cause += (
                " A plain SuperLink answers the same if another process is connected with the "
                f"key, or if this clock is over {MOST_AHEAD} s ahead or {MOST_BEHIND} s behind."
            )
        self._since = self._since or time.monotonic()
        waited = time.monotonic() - self._since
        if not self._has_warned and (is_waiting or is_online or waited > _QUIET_SECONDS):
            self._has_warned = True
            plan = "Waiting for that." if is_waiting else f"Trying for up to {patience} s."
            log.warning("%s %s", _STILL_ONLINE if is_online else cause, plan)
        if not is_waiting and waited > patience:
            in_use = "Another process is connected to the server with this site's key."
            raise NovalayerError(in_use if is_online else cause)
        time.sleep(RETRY_SECONDS)
