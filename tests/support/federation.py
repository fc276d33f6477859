"""A real SuperLink and real SuperNodes on loopback, set up as the docs say."""

import itertools
from contextlib import ExitStack, closing

from novalayer.launch.environment import free_port
from tests.support.link import Link
from tests.support.processes import Background, flags, novalayer


class Federation(ExitStack):
    def __init__(self, folder, names="abc", clients=3, insecure=False):
        super().__init__()
        self.folder, self.kit, self.port = folder, folder / "server", free_port()
        self.sites, self._logs = {}, itertools.count()
        self._security = ["--insecure"] if insecure else []
        address = f"localhost:{self.port}"
        novalayer(
            "deploy",
            "init",
            folder,
            *self._security,
            server=address,
            sites=",".join(names),
            control_port=free_port(),
        )
        novalayer("partition", clients=clients, out=folder / "data")

    def start(self, *command):
        return self.enter_context(Background(self.folder / f"{next(self._logs)}.log", *command))

    def start_server(self):
        self.server = self.start(self.kit / "start.sh")
        self.server.wait_for("Ready")

    def start_site(self, name):
        data = self.folder / "data" / str("abcd".index(name))
        script = self.folder / "sites" / name / "start.sh"
        self.sites[name] = self.start(script, *flags(data=data, device="cpu"))
        return self.sites[name]

    def start_all(self, names="abc"):
        self.start_server()
        for site in [self.start_site(name) for name in names]:
            site.wait_for("Connected")

    def submit(self, out, **settings):
        return self.start("novalayer", "deploy", "submit", self.kit, *flags(out=out, **settings))

    def relay(self, name):
        """Send the site's traffic through a link that the test controls."""
        link = self.enter_context(closing(Link(self.port)))
        config = self.folder / "sites" / name / "site.toml"
        config.write_text(config.read_text().replace(str(self.port), str(link.port)))
        return link

    def stored(self, name, pattern):
        return sorted((self.folder / "sites" / name / "state").glob(f"*/*/{pattern}"))
