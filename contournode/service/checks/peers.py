"""The machines around the node: whether its sources can reach it, and whether each destination answers."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

from pydicom import uid
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import build_context

from contournode.config import Config, DestinationConfig, ListenerConfig, SourceConfig
from contournode.config.values import is_loopback
from contournode.errors import ConfigError
from contournode.network.dimse import AssociationError, Requestor
from contournode.service.checks.check import Check
from contournode.storage.data_folder import DataFolder

_VERIFICATION = UID("1.2.840.10008.1.1")
_KINDS = {
    "rtstruct": (uid.RTStructureSetStorage, "structure sets"),
    "seg": (uid.SegmentationStorage, "SEG"),
    "ct": (uid.CTImageStorage, "CT"),
}
_NO_SEARCH = (HTTPStatus.FORBIDDEN, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_PATIENCE_SECONDS = 10  # someone is waiting at a terminal


def _echo(requestor: Requestor, sop_classes: list[UID]) -> tuple[list[UID], bool]:
    """Which of the classes the peer refuses, and whether it answers a C-ECHO with success. It stores nothing."""
    syntaxes: list[str | UID] = [ImplicitVRLittleEndian, ExplicitVRLittleEndian]
    association = requestor.associate(
        contexts=[build_context(each, syntaxes) for each in (*sop_classes, _VERIFICATION)]
    )
    accepted = {context.abstract_syntax for context in association.accepted_contexts}
    has_answered = _VERIFICATION in accepted and association.send_c_echo().get("Status") == 0
    association.release()
    return [each for each in (*sop_classes, _VERIFICATION) if each not in accepted], has_answered


def check_sources(config: Config) -> Iterator[Check]:
    return (_check_source(source, config.listener) for source in config.sources)


def _check_source(source: SourceConfig, listener: ListenerConfig) -> Check:
    subject = f"source {source.ae_title}"
    try:
        addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(source.host.partition("/")[0], None)]
    except OSError as error:
        return Check("failed", subject, f"{source.host} cannot be looked up ({error.strerror}); give its address.")
    if listener.is_loopback and not any(map(is_loopback, addresses)) and source.host not in ("0.0.0.0/0", "::/0"):
        cause = f"{source.host} cannot reach a node that listens on {listener.host}"
        return Check("failed", subject, f'{cause}; set host = "0.0.0.0" under [listener].')
    return Check("ok", subject, f"It is admitted from {source.host}.")


def check_destinations(config: Config) -> Iterator[Check]:
    if not config.destinations:
        yield Check("ok", "destinations", f"There are none, so results go to {DataFolder(config.data_dir).results}.")
    with ThreadPoolExecutor(8) as pool:
        nodes = [destination for destination in config.destinations if destination.folder is None]
        yield from pool.map(partial(_check_destination, our_title=config.listener.ae_title), nodes)


def _check_dicomweb(destination: DestinationConfig) -> Check:
    """STOW-RS has no echo, so it searches for a study that cannot exist or, if it may not search, stores nothing."""
    from contournode.network.dicomweb import DicomWebError, connect

    subject, url = f"destination {destination.name}", destination.address
    seconds = min(destination.timeout_seconds, _PATIENCE_SECONDS)
    try:
        try:
            with connect(destination, seconds) as client:
                client.search_for_studies(search_filters={"StudyInstanceUID": uid.generate_uid(None)}, limit=1)
        except DicomWebError as error:
            if error.status not in _NO_SEARCH:
                raise
            try:
                with connect(destination, seconds) as client:
                    client.store_instances([])
            except DicomWebError as refusal:
                if refusal.status != HTTPStatus.BAD_REQUEST:  # a fair answer to an empty request
                    raise
            return Check("warning", subject, f"{url} offers no search; try it with `contournode phantom --send`.")
    except ConfigError as error:
        return Check("failed", subject, str(error))
    except DicomWebError as error:
        return Check("failed", subject, f"{url} cannot be used ({error}); {error.remedy}.")
    address = urlsplit(url)
    if address.scheme == "http" and not is_loopback(address.hostname or ""):
        return Check("warning", subject, f"{url} answers, but scans and passwords go unencrypted; use https.")
    return Check("ok", subject, f"{url} answers QIDO-RS. `contournode phantom --send` shows whether it stores.")


def _check_destination(destination: DestinationConfig, our_title: str) -> Check:
    if destination.url:
        return _check_dicomweb(destination)
    subject, address = f"destination {destination.name}", destination.address
    kinds = [_KINDS[name] for name in dict.fromkeys((*destination.formats, *["ct"] * destination.forward_ct))]
    needed, takes = [sop_class for sop_class, _ in kinds], " and ".join(words for _, words in kinds)
    hasty = destination.model_copy(update={"timeout_seconds": min(destination.timeout_seconds, _PATIENCE_SECONDS)})
    try:
        refused, has_answered = _echo(Requestor(hasty, our_title), needed)
    except ConfigError as error:
        return Check("failed", subject, str(error))
    except AssociationError as error:
        return Check("failed", subject, f"No C-ECHO from {destination.ae_title} ({error}); {error.remedy}.")
    if lacking := " or ".join(each.name for each in refused if each in needed):
        return Check("failed", subject, f"{address} does not accept {lacking}; allow that for {our_title} there.")
    if has_answered:
        return Check("ok", subject, f"{address} answers C-ECHO, and accepts {takes}.")
    if _VERIFICATION in refused:
        cause = f"{address} accepts {takes}, but offers no C-ECHO"
        return Check("warning", subject, f"{cause}; try it with `contournode phantom --send`.")
    return Check("failed", subject, f"{address} did not answer C-ECHO with success; read that system's log.")
