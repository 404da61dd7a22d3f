"""The DICOM port and the status page's, with the certificates that they would serve."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress

from contournode.config import Config, ListenerConfig, ListenerTls, WebConfig
from contournode.errors import ContournodeError
from contournode.network import tls
from contournode.network.listening import listen
from contournode.service.checks.check import Check
from contournode.storage.data_folder import DataFolder, NodeReport


def check_ports(config: Config) -> Iterator[Check]:
    node = None
    with suppress(OSError):  # a data folder that cannot be read has its own check
        node = DataFolder(config.data_dir).running_node()
    if node:
        yield _check_worker(node)
    # Both ports are held at once, as the node holds them, so that a clash between the two shows.
    with ExitStack() as held:
        findings = [_check_listener(config.listener, node, held)]
        if config.web:
            findings.append(_check_page(config.web, node, held))
    yield from findings


def _check_worker(node: NodeReport) -> Check:
    running = f"It is running as process {node.pid}"
    if node.worker == "failing":
        return Check("failed", "node", f"{running}, but its worker cannot load the models; read its log.")
    return Check("ok", "node", f"{running}, and its worker is {node.worker}.")


def _check_listener(listener: ListenerConfig, node: NodeReport | None, held: ExitStack) -> Check:
    subject, address = "DICOM port", f"{listener.host} port {listener.port}"
    try:
        if listener.tls:
            tls.server_context(listener.tls)
        if not (node and listener.port in (node.port, 0)):
            held.enter_context(listen(listener.host, listener.port, "listener"))
    except ContournodeError as error:
        return Check("failed", subject, str(error))
    reach = ", which only this machine can reach" if listener.is_loopback else ""
    if node is None:
        return Check("ok", subject, f"{listener.ae_title} can listen on {address}{reach}.")
    listening = f"The node listens as {node.ae_title} on {node.host} port {node.port}"
    if (node.ae_title, node.host, node.port) != (listener.ae_title, listener.host, listener.port or node.port):
        return Check("warning", subject, f"{listening}, which is not what the config says; restart it.")
    return Check("ok", subject, f"{listening}{reach}.")


def _check_page(web: WebConfig, node: NodeReport | None, held: ExitStack) -> Check:
    subject, address = "status page", f"{web.host} port {web.port}"
    try:
        if web.certificate:
            tls.server_context(ListenerTls(certificate=web.certificate, private_key=web.private_key))
        if node and node.web_port and web.port in (node.web_port, 0):
            return Check("ok", subject, f"The node serves it on port {node.web_port}.")
        held.enter_context(listen(web.host, web.port, "web"))
    except ContournodeError as error:
        return Check("failed", subject, str(error))
    if node:
        return Check("warning", subject, f"The running node does not serve it on {address}; restart it.")
    return Check("ok", subject, f"It can be served on {address}.")
