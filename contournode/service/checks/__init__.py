"""Whether a node with this config could do its work. The checks leave nothing behind and disturb no running node."""

from collections.abc import Iterator
from pathlib import Path

from contournode.config import Config
from contournode.service.checks.check import Check
from contournode.service.checks.folders import check_data_folder, check_folders
from contournode.service.checks.logins import check_logins
from contournode.service.checks.peers import check_destinations, check_sources
from contournode.service.checks.ports import check_ports
from contournode.service.checks.protocols import check_protocols


def run_checks(config: Config, config_file: Path | None) -> Iterator[Check]:
    if config_file:
        yield Check("ok", "config", f"{config_file.absolute()} is valid.")
    else:
        yield Check("warning", "config", "There is no file, so these are the defaults; run `contournode init`.")
    yield from check_data_folder(config)
    yield from check_ports(config)
    yield from check_logins(config)
    yield from check_sources(config)
    yield from check_destinations(config)
    yield from check_folders(config)
    yield from check_protocols(config)

    from contournode.service.checks.models import check_device, check_models  # last, because torch is slow to import

    yield check_device(config.contouring.device)
    yield from check_models(config)
