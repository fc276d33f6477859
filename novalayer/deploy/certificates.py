"""Makes and reads a federation's certificates and node keys."""

import base64
import hashlib
import ipaddress
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from task.common import NovalayerError, write_atomically

CA_CERTIFICATE = "ca.crt"
SERVER_FILES = ("server.key", "server.crt", CA_CERTIFICATE)

_NOTICE = timedelta(days=60)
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
    private = key.private_bytes(_PEM, serialization.PrivateFormat.OpenSSH, _PLAIN)
    return private, public_line(key.public_key())


def read_node_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(read_credential(path), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise NovalayerError(f"{path} is not a site's private key.")
    return key


def read_credential(path: Path) -> bytes:
    if not path.is_file():
        raise NovalayerError(f"{path} is missing.")
    return path.read_bytes()


def public_line(key: ec.EllipticCurvePublicKey) -> bytes:
    line = key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    return line + b"\n"


def key_fingerprint(line: bytes) -> str:
    """As `ssh-keygen -l` gives it."""
    return _fingerprint(base64.b64decode(line.split()[1]))


def ca_fingerprint(pem: bytes) -> str:
    """It covers every certificate in `pem`, since a site trusts them all."""
    certificates = x509.load_pem_x509_certificates(pem)
    return _fingerprint(b"".join(c.public_bytes(serialization.Encoding.DER) for c in certificates))


def expiry(path: Path) -> datetime:
    """Return the end of the certificate in the file that lasts longest."""
    try:
        certificates = x509.load_pem_x509_certificates(read_credential(path))
    except ValueError:
        raise NovalayerError(f"{path} is not a certificate.") from None
    return max(certificate.not_valid_after_utc for certificate in certificates)


def expiry_warning(path: Path) -> str | None:
    end = expiry(path)
    if end - datetime.now(UTC) > _NOTICE:
        return None
    return (
        f"The server's certificate is valid only until {end:%Y-%m-%d}. Its operator renews it "
        "with `novalayer deploy renew`."
    )


def _fingerprint(data: bytes) -> str:
    return "SHA256:" + base64.b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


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
