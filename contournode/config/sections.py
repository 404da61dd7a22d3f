"""The config file's sections: their keys and their defaults."""

from pathlib import PurePath
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator
from pydantic_core import PydanticCustomError

from contournode.anatomy.structures import standard_name
from contournode.config.models import ModelChoice
from contournode.config.values import (
    AeTitle,
    Count,
    Duration,
    Host,
    HostOrNetwork,
    LocalPath,
    Name,
    Port,
    ProtocolName,
    Section,
    Timeout,
    is_loopback,
)


def _named_after(keys: Any, *candidates: str) -> Any:
    """An entry without a name takes that of its AE title, its folder or its URL's host."""
    for key in candidates if isinstance(keys, dict) else ():
        if isinstance(value := keys.get(key), str | PurePath) and value:
            name = PurePath(value).name if key == "folder" else urlsplit(str(value)).hostname if key == "url" else value
            return {"name": str(name or key)[:64], **keys}
    return keys


def _url(url: str) -> str:
    parts = urlsplit(url)
    is_plain = url.isascii() and url.isprintable() and " " not in url
    if not is_plain or parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give an address that starts with http:// or https://")
    return url


class ListenerTls(Section):
    """With this section the port takes TLS only. Files are PEM."""

    certificate: LocalPath
    """The node's certificate, followed by its chain."""
    private_key: LocalPath | None = None
    """Its key, with no password. Without it, the key is in the certificate's file."""
    client_ca: LocalPath | None = None
    """When set, each sender must show a certificate from a root or intermediate authority in this file."""


class ListenerConfig(Section):
    """Where the node receives DICOM."""

    ae_title: AeTitle = "CONTOURNODE"
    """The node's AE title, for both receiving and sending. It also answers to any title that a rule names."""
    host: Host = "127.0.0.1"
    """The address to listen on. If other machines can reach it, you must list the senders under `[[sources]]`."""
    port: Port = 11112
    """The DICOM port. With 0 the node takes a free one, which `contournode status` shows."""
    quiet_seconds: Duration = 30
    """How long a series must be silent before it counts as complete."""
    idle_seconds: Timeout = 300
    """An association that is silent for this long is aborted, and a stalled copy into a watched folder is given up.
    Raise it for a sender that keeps associations open after its last image."""
    max_associations: Annotated[Count, Field(ge=1, le=200)] = 32
    """How many associations may be open at once, up to 200."""
    tls: ListenerTls | None = None

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)


class SourceConfig(Section):
    """A machine that may send. It must match both keys. With no entry, any sender on loopback is accepted."""

    ae_title: AeTitle
    """The calling AE title. Case matters."""
    host: HostOrNetwork = "127.0.0.1"
    """An address, a network such as `192.0.2.0/24`, or a name, which is looked up at each association."""


class WatchedFolderConfig(Section):
    """A folder from which the node reads DICOM files. It changes and deletes nothing there, and remembers what it
    has taken. Remove a series' files once its job has left `receiving`."""

    folder: LocalPath
    """It is read to any depth, but not in hidden folders or through links to folders. It may not hold a destination,
    the data folder or another watched folder."""
    name: Name = Field(default="", validate_default=False)
    """The name that rules and jobs use for this sender. Without it, the folder's name is used."""
    settle_seconds: Duration = 2
    """How long a file must stay unchanged before it is read. A stalled or damaged copy holds its series up, and
    copying the file again mends the job."""

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_folder(cls, keys: Any) -> Any:
        return _named_after(keys, "folder")


class DestinationTls(Section):
    """With this section the node connects over TLS only. Write it after the entry that it belongs to."""

    ca: LocalPath | None = None
    """The certificate of the authority that signed the other machine's certificate, or that certificate itself. Without
    it, the system's authorities are trusted."""
    server_name: Host | None = None
    """The name that the certificate must bear. Without it, `host`."""
    certificate: LocalPath | None = None
    """A client certificate to show."""
    private_key: LocalPath | None = None
    """Its key, with no password. Without it, the key is in the certificate's file."""

    @model_validator(mode="after")
    def _key_has_its_certificate(self) -> Self:
        if self.private_key and not self.certificate:
            raise ValueError("private_key needs its certificate")
        return self


class DicomWebKeys(Section):
    """What a destination and a PACS need to be reached by DICOMweb."""

    url: Annotated[str, AfterValidator(_url), AfterValidator(lambda url: url.rstrip("/"))] | None = None
    """The root of a DICOMweb service, such as `https://pacs.example.org/dicom-web`, to use instead of `ae_title`."""
    token_file: LocalPath | None = None
    """A file that holds a bearer token for `url`. It is read for each request, so it can be renewed at any time."""
    username: Name | None = None
    """The account for HTTP Basic authentication at `url`."""
    password_file: LocalPath | None = None
    """A file that holds that account's password."""
    tls: DestinationTls | None = None

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        given = {key for key in self.model_fields_set if getattr(self, key) is not None}
        if not self.url:
            if keys := sorted(given & {"token_file", "username", "password_file"}):
                raise ValueError(f"{keys[0]} is for DICOMweb, so add url or remove it")
            return self
        if keys := sorted(given & {"ae_title", "folder", "host", "port", "calling_ae_title", "move_port", "move_host"}):
            raise ValueError(f"a DICOMweb url has no {keys[0]}, so remove one of the two keys")
        if set("@?#") & set(self.url):
            raise ValueError("url takes no password or query, so use username and password_file, or token_file")
        if bool(self.username) != bool(self.password_file) or (self.username and self.token_file):
            raise ValueError("give either token_file, or username with password_file")
        if self.tls and urlsplit(self.url).scheme != "https":
            raise ValueError("with a tls section the url must start with https://")
        return self


class DestinationConfig(DicomWebKeys):
    """A DICOM node, a DICOMweb service or a folder. Each result goes to every entry, unless a rule chooses some. With
    no entry, results go to the folder `results` in the data folder."""

    ae_title: AeTitle = Field(default="", validate_default=False)
    """The called AE title. Give this, `url` or `folder`."""
    folder: LocalPath | None = None
    """A folder to write results into. Each is a file such as `000012-3fa9c1d2-1.dcm`, which begins with the job's
    number and appears only once it is complete. If another account must read the files, give the folder mode 2770 and a
    shared group."""
    name: Name = Field(default="", validate_default=False)
    """Its name for rules and in the job log. Without it, its AE title, its URL's host or its folder's name."""
    host: Host = "127.0.0.1"
    """An address or a name."""
    port: Annotated[Port, Field(ge=1)] = 104
    """Its DICOM port."""
    formats: Annotated[tuple[Literal["rtstruct", "seg"], ...], Field(min_length=1)] = ("rtstruct",)
    """`rtstruct`, `seg` for DICOM SEG, or both."""
    forward_ct: bool = False
    """Send the CT first, for a system that refuses a structure set whose CT it lacks."""
    timeout_seconds: Timeout = 30
    """How long to wait for a connection, for each answer, and for a destination that has stopped reading. A C-STORE
    gets 2 s more for each MB."""
    give_up_seconds: Duration = 4 * 3600
    """If a result cannot be delivered for this long, its job fails, so that someone is told. The node goes on trying
    until the job is dismissed."""

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_place(cls, keys: Any) -> Any:
        return _named_after(keys, "ae_title", "url", "folder")

    @model_validator(mode="after")
    def _is_one_kind_of_place(self) -> Self:
        if not (self.ae_title or self.url or self.folder):
            raise PydanticCustomError("missing_either", "give a place", {"key": "ae_title", "or": "folder or url"})
        for key in ("ae_title", "host", "port", "timeout_seconds", "tls"):
            if self.folder and key in self.model_fields_set:
                raise ValueError(f"a folder has no {key}, so remove one of the two keys")
        return self

    @property
    def address(self) -> str:
        return str(self.folder or self.url or f"{self.ae_title} at {self.host} port {self.port}")


class PacsConfig(DicomWebKeys):
    """An archive from which `contournode cohort` fetches, by study root queries or by QIDO-RS and WADO-RS."""

    ae_title: AeTitle = Field(default="", validate_default=False)
    """The called AE title. Give this or `url`."""
    name: Name = Field(default="", validate_default=False)
    """Its name for `--pacs`. Without it, its AE title or its URL's host."""
    host: Host = "127.0.0.1"
    """An address or a name."""
    port: Annotated[Port, Field(ge=1)] = 104
    """Its DICOM port."""
    calling_ae_title: AeTitle = "CONTOURCOHORT"
    """The title that the PACS must allow to query and retrieve."""
    move_port: Annotated[Port, Field(ge=1)] | None = None
    """Fetch by C-MOVE, and receive on this port. The PACS must know `calling_ae_title` at this port. Without it, C-GET
    is used."""
    move_host: Host | None = None
    """Where to listen for the moved images. Without it, the address that reaches the PACS."""
    timeout_seconds: Timeout = 300
    """For each answer."""
    move_tls: ListenerTls | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_title(cls, keys: Any) -> Any:
        return _named_after(keys, "ae_title", "url")

    @model_validator(mode="after")
    def _has_an_address(self) -> Self:
        if not (self.ae_title or self.url):
            raise PydanticCustomError("missing_either", "give a place", {"key": "ae_title", "or": "url"})
        return self

    @model_validator(mode="after")
    def _images_are_as_private_as_queries(self) -> Self:
        if self.tls and self.move_port and not self.move_tls:
            raise ValueError("with tls, the images that come to move_port need move_tls, so add it")
        return self


class ContouringConfig(ModelChoice):
    """The models, and how they run. Commands that contour without a node read this section too."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu`, `cuda` or `auto`. With `auto` the node uses a GPU if it passes a test, and otherwise logs why not. PyPI's
    torch 2.13 needs compute capability 7.5 (a T4 or RTX 20) and driver 580."""
    cardiac_substructures: bool = True
    """`false` leaves out the cardiac model, and all that is built from its structures."""
    crf: Literal["torch", "pydensecrf", "off"] = "torch"
    """The CRF's back end: `torch`, `off`, or `pydensecrf`, which needs the extra of that name."""
    holes: Literal["keyhole", "nested"] = "keyhole"
    """`keyhole` joins each hole to its outline by a channel of no width, which suits any fill rule. `nested` writes
    each hole as a contour of its own, as Eclipse exports them."""


class WorkerConfig(Section):
    """The process that contours."""

    deadline_seconds: Timeout = 900
    """A worker that takes longer over one job, or one patient of a cohort, is replaced."""


class StorageConfig(Section):
    """What is kept in the data folder."""

    keep_images_days: Duration = 14
    """How long a finished job's images, and received structure sets and doses, are kept. A failed job keeps its
    images until it is dismissed."""
    keep_records_days: Timeout | None = None
    """How long after a job has finished its patient's name, ID and UIDs, its results and its dose tables are erased.
    Without it, they are kept for ever. See [Retention](../backup.md#retention)."""
    min_free_mb: Count = 1000
    """With less free disk than this, images are refused."""

    @property
    def keep_files_days(self) -> float:
        """Images name their patient too."""
        return min(self.keep_images_days, self.keep_records_days or self.keep_images_days)


class CorrectionsConfig(Section):
    """Reviewed structure sets that are sent back to the node."""

    keep_cases: bool = False
    """Keep each corrected case in `corrected/` in the data folder, for `contournode dataset`. The CT must still be
    there, so set `keep_images_days` longer than reviews take. These cases name their patients and are never deleted."""
    tolerance_mm: Annotated[Duration, Field(le=20)] = 2
    """The tolerance of the surface Dice and the added path length, up to 20. A change applies only to sets that come
    afterwards."""
    action_level_percent: Annotated[Duration, Field(le=100)] = 10
    """The trend marks a structure when more than this much of its surface was edited, as the median of its latest ten
    cases. No structure is marked until it has five cases."""
    action_levels_percent: dict[str, Annotated[Duration, Field(le=100)]] = Field(default_factory=dict)
    """Levels of their own for some structures, as in `{ A_LAD = 40 }`."""

    def action_level_for(self, structure: str) -> float:
        own = {standard_name(name) or name: level for name, level in self.action_levels_percent.items()}
        return own.get(structure, self.action_level_percent)


class DoseConfig(Section):
    """The dose tables of jobs whose RTDOSE is sent to the node."""

    metrics: tuple[str, ...] = ()
    """The metrics to give, written as for `contournode dose`, whose defaults apply without this key. Tables that have
    already been made do not change."""
    protocol: ProtocolName | None = None
    """A shipped protocol, or a CSV file, against which each plan is checked. A rule may choose another."""


class WebhookConfig(Section):
    """Each failed job is reported by a POST, in order and across restarts. After any answer but 2xx the node tries
    again for a day, so a report may arrive twice, with the same `event_id`."""

    url: Annotated[str, AfterValidator(_url)]
    """An `http://` or `https://` address. It may hold a token or `user:password@`, and is never logged. The system's
    authorities and `https_proxy` apply."""
