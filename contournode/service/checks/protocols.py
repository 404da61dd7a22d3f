"""Whether the protocols that the config names can be read."""

from collections.abc import Iterator

from contournode.config import Config
from contournode.dose.protocol import read_protocol
from contournode.errors import ConfigError
from contournode.service.checks.check import Check


def check_protocols(config: Config) -> Iterator[Check]:
    for name in config.protocols:
        try:
            protocol = read_protocol(name)
        except ConfigError as error:
            yield Check("failed", "protocol", str(error))
            continue
        if protocol.is_shipped:
            yield Check("warning", "protocol", f"{name} is second-hand; check a copy against the original.")
        else:
            yield Check("ok", "protocol", f"{name} has {len(protocol.constraints)} constraints.")
