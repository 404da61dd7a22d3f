"""The places that results go to: a DICOM node, a DICOMweb service, or a folder."""

from collections.abc import Sequence
from pathlib import Path

from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import build_context
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from contournode import durable
from contournode.config import RESULTS_FOLDER, Config, DestinationConfig
from contournode.errors import ConfigError
from contournode.formats.dicom.files import read_file, read_header
from contournode.formats.dicom.pixels import decompress
from contournode.network.dimse import AssociationError, Requestor
from contournode.service.deliver.copying import copy_into
from contournode.service.deliver.protocol import DeliveryError, Destination, is_stored, patience_seconds
from contournode.service.missing_folders import why_away
from contournode.storage.data_folder import DataFolder

_UNCOMPRESSED = (ImplicitVRLittleEndian, ExplicitVRLittleEndian)


class ResultsFolder(Destination):
    """In the data folder, and as private as the rest of it."""

    def __init__(self, data: DataFolder) -> None:
        super().__init__(DestinationConfig(name=RESULTS_FOLDER, folder=data.results, give_up_seconds=3600))
        self._data = data

    def send(self, files: Sequence[Path]) -> None:
        durable.make_folder(self._data.results)
        for file in files:
            copy_into(self._data.results, file, mode=0o600, marks=self._data.exported)


class FolderDestination(Destination):
    """Another system reads it, so the group may read its files. It is never made here: it may be a lost mount."""

    def __init__(self, settings: DestinationConfig, data: DataFolder) -> None:
        assert settings.folder
        super().__init__(settings)
        self._folder = settings.folder
        self._data = data

    def send(self, files: Sequence[Path]) -> None:
        for file in files:
            if self._is_interrupted:
                raise DeliveryError("the node is stopping")
            try:
                self._confirm_the_folder()
                copy_into(self._folder, file, mode=0o660, marks=self._data.exported)
                self._confirm_the_folder()  # it may have gone just before the copy
            except OSError as error:
                raise DeliveryError(f"cannot write to {self._folder}: {error.strerror}") from None
            except ConfigError:
                raise DeliveryError(f"{self._folder} holds another version of an image of this CT; move it") from None

    def _confirm_the_folder(self) -> None:
        if cause := why_away(self._folder, self._data, mark=True):
            raise DeliveryError(cause)


def destinations_of(config: Config) -> list[Destination]:
    data = DataFolder(config.data_dir)

    def destination(settings: DestinationConfig) -> Destination:
        if settings.url:
            from contournode.service.deliver.stow import StowDestination  # few nodes need its libraries

            return StowDestination(settings)
        if settings.folder:
            return FolderDestination(settings, data)
        return DicomDestination(settings, config.listener.ae_title)

    return [destination(settings) for settings in config.destinations] or [ResultsFolder(data)]


class DicomDestination(Destination):
    def __init__(self, settings: DestinationConfig, calling_ae_title: str) -> None:
        super().__init__(settings)
        self._requestor = Requestor(settings, calling_ae_title)

    def send(self, files: Sequence[Path]) -> None:
        statuses = set()
        try:
            association = self._requestor.associate(contexts=_contexts_for(files))
        except AssociationError as error:
            raise DeliveryError(str(error)) from None
        try:
            for file in files:
                association.dimse_timeout = association.network_timeout = patience_seconds(self._settings, file)
                statuses.add(_store(association, read_file(file)))
        finally:
            association.release()  # at once: some receivers import nothing until they see it
            self._requestor.hang_up()
        self._warn_of(statuses)

    def interrupt(self) -> None:
        self._requestor.interrupt()


def _contexts_for(files: Sequence[Path]) -> list[PresentationContext]:
    """For each SOP class, the syntax in which its files are stored, and implicit and explicit VR.

    Each has a context of its own. Given the choice, many peers take explicit VR, and converting contours takes seconds.
    """
    stored = {(header.SOPClassUID, header.file_meta.TransferSyntaxUID) for header in map(read_header, files)}
    plain = {(sop_class, syntax) for sop_class, _ in stored for syntax in _UNCOMPRESSED}
    return [build_context(*kind) for kind in sorted(stored | plain)]


def _store(association: Association, dataset: Dataset) -> int:
    sop_class, syntax = dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID
    accepted = [each.transfer_syntax[0] for each in association.accepted_contexts if each.abstract_syntax == sop_class]
    if not accepted:
        raise DeliveryError(f"it does not accept {sop_class.name}")
    if syntax not in accepted and not syntax.is_little_endian:  # pynetdicom converts only between the others
        raise DeliveryError(f"it does not accept {syntax.name}")
    if syntax not in accepted and syntax.is_compressed:
        decompress(dataset)
    status = association.send_c_store(dataset).get("Status") if association.is_established else None
    if status is None:
        raise DeliveryError("no answer to C-STORE, or the connection was closed")
    if not is_stored(status):
        raise DeliveryError(f"it refused {sop_class.name} with status {status:04X}")
    return int(status)
