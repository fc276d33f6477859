"""Makes a federation's certificates and node keys."""

import ipaddress
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from task.common import write_atomically

CA_CERTIFICATE = "ca.crt"

_LIFETIME = timedelta(days=3650)
_PEM = serialization.Encoding.PEM
_PLAIN = serialization.NoEncryption()


def write_server_credentials(folder: Path, host: str) -> None:
    """Sign one certificate with a new CA. The CA's key is discarded, so it signs no other."""
    ca_key = ec.generate_private_key(ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    ca_name = x509.Name.from_rfc4514_string(f"CN=novalayer CA {secrets.token_hex(4)}")
    signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    ca = (
        _builder(ca_name, ca_name, ca_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .sign(ca_key, hashes.SHA256())
    )
    # The Control API on loopback uses the same certificate.
    hosts = [_host(name) for name in dict.fromkeys([host, "localhost", "127.0.0.1"])]
    authority = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    certificate = (
        _builder(x509.Name.from_rfc4514_string("CN=novalayer server"), ca_name, key)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(authority, critical=False)
        .sign(ca_key, hashes.SHA256())
    )
    private_key = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, _PLAIN)
    write_atomically(folder / CA_CERTIFICATE, ca.public_bytes(_PEM))
    write_atomically(folder / "server.crt", certificate.public_bytes(_PEM))
    write_atomically(folder / "server.key", private_key, mode=0o600)


def make_node_key() -> tuple[bytes, bytes]:
    """Return a private and a public key, in the form that Flower takes."""
    key = ec.generate_private_key(ec.SECP384R1())
    public = key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    return key.private_bytes(_PEM, serialization.PrivateFormat.OpenSSH, _PLAIN), public + b"\n"


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + _LIFETIME,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
