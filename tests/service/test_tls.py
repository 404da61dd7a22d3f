"""DICOM TLS in both directions, against DCMTK."""

import ipaddress
import socket
import ssl
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from contournode.config import DestinationConfig, DestinationTls, ListenerTls
from contournode.errors import ConfigError
from contournode.network import tls
from contournode.service.deliver.destinations import DicomDestination
from contournode.service.deliver.protocol import DeliveryError
from tests.ct_files import save_images, write_series
from tests.needs import debian_tool
from tests.service.peers import dcmtk, series, storescp, wait_for
from tests.service.rigs import Bench


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Self-signed certificates for 127.0.0.1, each its own authority."""
    folder = tmp_path_factory.mktemp("keys")
    for who in ("node", "peer", "stranger"):
        key = rsa.generate_private_key(65537, 2048)
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, who)])
        now, day = datetime.now(UTC), timedelta(days=1)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
            .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        (folder / f"{who}.crt").write_bytes(certificate.public_bytes(pem))
        (folder / f"{who}.key").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
    return folder


def listener_tls(keys, more=""):
    return f"[listener.tls]\ncertificate = '{keys}/node.crt'\nprivate_key = '{keys}/node.key'\n{more}"


def as_dcmtk(keys, who):
    return "+tls", keys / f"{who}.key", keys / f"{who}.crt", "+cf", keys / "node.crt"


def test_the_listener_takes_tls_alone_and_a_stalled_handshake_blocks_no_one(tmp_path, keys, caplog):
    with Bench(tmp_path, listener_tls(keys)) as bench, socket.create_connection(("127.0.0.1", bench.port)) as stalled:
        stalled.sendall(b"\x16\x03\x01")
        images = series()
        files = save_images(tmp_path / "ct", images)
        assert dcmtk("storescu", bench.port, "+tla", "+cf", keys / "node.crt", *files).returncode == 0
        assert len(bench.spooled(images)) == 8
        assert "TLS failed" not in caplog.text and "timed out" not in caplog.text  # the stalled one is still there
        assert dcmtk("echoscu", bench.port).returncode != 0
        wait_for(lambda: "Refused 127.0.0.1: TLS failed" in caplog.text)


def test_the_listener_can_demand_a_client_certificate(tmp_path, keys):
    with Bench(tmp_path, listener_tls(keys, f"client_ca = '{keys}/peer.crt'")) as bench:
        assert dcmtk("echoscu", bench.port, *as_dcmtk(keys, "peer")).returncode == 0
        assert dcmtk("echoscu", bench.port, *as_dcmtk(keys, "stranger")).returncode != 0
        assert dcmtk("echoscu", bench.port, "+tla", "+cf", keys / "node.crt").returncode != 0


def test_a_destination_is_checked_and_shown_the_nodes_certificate(tmp_path, keys):
    files = write_series(tmp_path / "ct")
    right = {"ca": keys / "peer.crt", "certificate": keys / "node.crt", "private_key": keys / "node.key"}
    with storescp(tmp_path / "tps", *as_dcmtk(keys, "peer")) as port:

        def send(**changes):
            settings = DestinationConfig(ae_title="TPS", port=port, tls=DestinationTls(**right | changes))
            DicomDestination(settings, "CONTOURNODE").send(files)

        for wrong in ({"ca": keys / "stranger.crt"}, {"ca": None}, {"server_name": "elsewhere.example"}):
            with pytest.raises(DeliveryError, match="certificate is not trusted"):
                send(**wrong)
        with pytest.raises(DeliveryError):
            send(certificate=None, private_key=None)
        assert not list((tmp_path / "tps").iterdir())
        send()
    assert len(list((tmp_path / "tps").iterdir())) == len(files)


@pytest.mark.parametrize(("key", "words"), [("peer.key", "mismatched"), ("absent.key", "No such file")])
def test_a_wrong_key_is_a_config_error(keys, key, words):
    with pytest.raises(ConfigError, match=words):
        tls.server_context(ListenerTls(certificate=keys / "node.crt", private_key=keys / key))


@pytest.mark.parametrize("trusted", ["root", "intermediate"])
def test_a_plain_openssl_authority_or_its_intermediate_is_trusted_in_both_directions(tmp_path, monkeypatch, trusted):
    for name, issuer in (("root", None), ("intermediate", "root"), ("leaf", "intermediate")):
        words = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.crt"
        words += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        words += f" -CA {issuer}.crt -CAkey {issuer}.key" if issuer else ""
        subprocess.run([debian_tool("openssl"), *words.split()], cwd=tmp_path, check=True, capture_output=True)
    chain, ca = tmp_path / "chain.pem", tmp_path / f"{trusted}.crt"
    chain.write_text("".join((tmp_path / name).read_text() for name in ("leaf.key", "leaf.crt", "intermediate.crt")))

    def as_python_3_13(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_python_3_13)
    images = series()
    with Bench(tmp_path, f"[listener.tls]\ncertificate = '{chain}'\nclient_ca = '{ca}'") as bench:
        own = DestinationConfig(ae_title="CONTOURNODE", port=bench.port, tls=DestinationTls(ca=ca, certificate=chain))
        DicomDestination(own, "CTSIM").send(save_images(tmp_path / "ct", images))
        assert len(bench.spooled(images)) == 8
