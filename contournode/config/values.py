"""The kinds of value that the config file holds."""

import difflib
import ipaddress
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from contournode.config.protocols import SHIPPED_PROTOCOLS


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = info.context or Path.cwd()
    try:
        return folder / path.expanduser()
    except RuntimeError:
        raise ValueError("it starts with a home folder that does not exist, so give the whole path") from None


def _shipped_or_beside_the_file(protocol: str, info: ValidationInfo) -> str:
    return protocol if protocol in SHIPPED_PROTOCOLS else str(_beside_the_file(Path(protocol), info))


def _ae_title(title: str) -> str:
    title = title.strip()
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title):
        raise ValueError("an AE title has 1 to 16 ASCII characters and no backslash")
    return title


def _host(host: str) -> str:
    host = host.strip()
    if not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{0,62}[^\W\d][\w-]*\.?", host, re.ASCII):
        try:
            ipaddress.ip_address(host)
        except ValueError:
            raise ValueError("give an IP address or a host name, without a port") from None
    return host


def _host_or_network(host: str) -> str:
    return str(ipaddress.ip_network(host.strip(), strict=False)) if "/" in host else _host(host)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
LocalPath = Annotated[Path, AfterValidator(_beside_the_file)]
ProtocolName = Annotated[str, Field(min_length=1), AfterValidator(_shipped_or_beside_the_file)]
AeTitle = Annotated[str, AfterValidator(_ae_title)]
Host = Annotated[str, AfterValidator(_host)]
HostOrNetwork = Annotated[str, AfterValidator(_host_or_network)]
Name = Annotated[str, Field(min_length=1, max_length=64)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Port = Annotated[Count, Field(le=65535)]
Duration = Annotated[float, Field(ge=0, le=1e6), BeforeValidator(_not_boolean)]
Timeout = Annotated[Duration, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def nearest(unknown: str, valid: Iterable[str]) -> str:
    """The likeliest spelling. People often stop short, so a name that starts with theirs is favoured."""

    def likeness(name: str) -> float:
        ratio = difflib.SequenceMatcher(None, unknown.lower(), name.lower()).ratio()
        return ratio + 0.25 * name.lower().startswith(unknown.lower())

    return max(valid, key=likeness)
