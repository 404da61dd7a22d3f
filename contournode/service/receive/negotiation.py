"""Who may associate with the listener, and what they may send."""

import ipaddress
import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydicom import uid
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext, build_context
from pynetdicom.service_class import StorageServiceClass, VerificationServiceClass
from pynetdicom.sop_class import register_uid, uid_to_service_class

from contournode.config import Config, SourceConfig
from contournode.formats.dicom.completeness import CT_SOP_CLASSES
from contournode.formats.dicom.rtdose import VARIAN_PLAN_CLASS
from contournode.service.receive.transfers import TransferSource

register_uid(VARIAN_PLAN_CLASS, "VarianRTPlanStorage", StorageServiceClass)

LOSSLESS_SYNTAXES = (
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
)
CT_SYNTAXES = (*LOSSLESS_SYNTAXES, uid.JPEGLSNearLossless, uid.JPEG2000)


@dataclass(frozen=True)
class Rejection:
    codes: tuple[int, int, int]  # result, source and reason (PS3.8 9.3.4)
    why: str


def rejection_of(source: TransferSource, called_ae_title: str, config: Config) -> Rejection | None:
    # The config allows an empty list only on loopback.
    if config.sources and not any(_is_listed(source, listed) for listed in config.sources):
        return Rejection((1, 1, 3), "no [[sources]] entry has that AE title with that address")
    if called_ae_title not in config.called_ae_titles:
        return Rejection((1, 1, 7), f"it called {called_ae_title!r}, and this node is {config.listener.ae_title!r}")
    return None


def _is_listed(source: TransferSource, listed: SourceConfig) -> bool:
    if source.ae_title != listed.ae_title:
        return False
    if "/" in listed.host:
        return ipaddress.ip_address(source.host) in ipaddress.ip_network(listed.host)
    try:
        return any(source.host == address[0] for *_, address in socket.getaddrinfo(listed.host, None))
    except OSError:
        return False


def contexts_for(proposed: Iterable[PresentationContext]) -> list[PresentationContext]:
    """Accept every standard kind of storage, since a scanner may give up on a study if its dose report is refused."""
    offers: dict[uid.UID, list[uid.UID]] = defaultdict(list)
    for context in proposed:
        if context.abstract_syntax:
            offers[context.abstract_syntax] += context.transfer_syntax
    return [
        build_context(sop_class, _acceptable(sop_class, syntaxes))
        for sop_class, syntaxes in offers.items()
        if uid_to_service_class(sop_class) in (StorageServiceClass, VerificationServiceClass)
    ]


def refused_ct_syntaxes(association: Association, *, has_stored: bool) -> str:
    """Many senders offer every syntax that they know, so a refused one is named only if it kept a CT away."""
    if has_stored and any(each.abstract_syntax in CT_SOP_CLASSES for each in association.accepted_contexts):
        return ""
    proposed = association.requestor.requested_contexts
    offers = (context.transfer_syntax for context in proposed if context.abstract_syntax in CT_SOP_CLASSES)
    return " or ".join(sorted({each.name for offer in offers if set(offer).isdisjoint(CT_SYNTAXES) for each in offer}))


def _acceptable(sop_class: uid.UID, offered: Sequence[uid.UID]) -> list[str | uid.UID]:
    """The sender's own order, which spares it a conversion, but never a lossy syntax before a lossless one."""
    known = CT_SYNTAXES if sop_class in CT_SOP_CLASSES else uid.AllTransferSyntaxes
    usable = sorted((syntax for syntax in offered if syntax in known), key=lambda each: each not in LOSSLESS_SYNTAXES)
    return [*usable, uid.ImplicitVRLittleEndian]
