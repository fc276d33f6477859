"""How a site reaches the server: directly, or through an HTTP proxy. gRPC explains no failure."""

import http.client
import ipaddress
import os
import socket
import ssl
from base64 import b64encode
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import SplitResult, unquote, urlsplit

from requests.utils import should_bypass_proxies

from novalayer.adapter.fleet import LinkError
from novalayer.deploy.certificates import CA_CERTIFICATE, expiry
from novalayer.deploy.kit import Config
from strategies.protocol.messages import plain_text
from task.common import NovalayerError, SettingsError

_VARIABLES = ("grpc_proxy", "https_proxy", "HTTPS_PROXY", "http_proxy")
_SECONDS = 10


class CertificateError(NovalayerError):
    pass


@dataclass(frozen=True)
class Route:
    server: Config
    proxy: SplitResult | None = None
    variable: str = ""
    """The environment variable that names the proxy."""

    @classmethod
    def to(cls, server: Config) -> Self:
        variable = next((name for name in _VARIABLES if os.environ.get(name)), None)
        exempt = os.environ.get("no_grpc_proxy")  # noqa: SIM112
        if not variable or _is_local(server.host):
            return cls(server)
        if should_bypass_proxies(f"https://{server.address}", exempt):
            return cls(server)
        text = os.environ[variable]
        try:
            proxy = urlsplit(text if "://" in text else f"http://{text}")
            is_usable = proxy.scheme == "http" and proxy.hostname and proxy.port != 0
        except ValueError:
            is_usable = False
        if not is_usable:  # The text may hold a password, so it is not repeated.
            raise SettingsError(
                f"{variable} must be http://HOST:PORT, the only kind of proxy that gRPC can use. "
                f"To connect directly, add {server.host} to no_proxy."
            )
        return cls(server, proxy, variable)

    def __str__(self) -> str:
        if self.proxy is None:
            return self.server.address
        return f"{self.server.address} through the proxy {self._place} ({self.variable})"

    @property
    def proxy_url(self) -> str | None:
        if self.proxy is None:
            return None
        user, at, _ = self.proxy.netloc.rpartition("@")
        return f"http://{user}{at}{self._place}"

    def probe(self, ca: Path | None) -> None:
        """Connect once. `LinkError` is for what may pass, and `CertificateError` for the rest."""
        context = _trusting(ca) if ca else None
        try:
            with closing(self._connect()) as connection:
                if context:
                    context.wrap_socket(connection, server_hostname=self.server.host).close()
        except ssl.SSLCertVerificationError as error:
            advice = (
                "A proxy that inspects TLS has to let this address through unchanged."
                if self.proxy
                else "Check the address."
            )
            raise CertificateError(
                f"The server at {self} does not match this site's {CA_CERTIFICATE}: "
                f"{error.verify_message}. {advice} If the server's certificate was renewed, ask "
                f"its operator for the new {CA_CERTIFICATE}."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise LinkError(plain_text(getattr(error, "strerror", None) or str(error))) from None

    @property
    def _place(self) -> str:
        assert self.proxy is not None
        place = self.proxy.netloc.rpartition("@")[2]
        return place if self.proxy.port else f"{place}:80"

    def _connect(self) -> socket.socket:
        if self.proxy is None:
            return socket.create_connection((self.server.host, self.server.port), _SECONDS)
        headers = {}
        if self.proxy.username:
            secret = f"{unquote(self.proxy.username)}:{unquote(self.proxy.password or '')}"
            headers["Proxy-Authorization"] = f"Basic {b64encode(secret.encode()).decode()}"
        tunnel = http.client.HTTPConnection(self._place, timeout=_SECONDS)
        tunnel.set_tunnel(self.server.address, headers=headers)
        tunnel.connect()
        connection: socket.socket = tunnel.sock
        return connection


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _trusting(ca: Path) -> ssl.SSLContext:
    expiry(ca)  # It names a file that is missing, or is no certificate.
    context = ssl.create_default_context(cafile=ca)
    context.set_alpn_protocols(["h2"])
    return context
