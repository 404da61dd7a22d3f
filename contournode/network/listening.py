"""Taking a port, for the node and for the check that tells whether it could."""

import errno
import os
import socket

from contournode.errors import ContournodeError

_REMEDIES = {
    errno.EADDRINUSE: "stop the program that has it (`ss -ltnp` names it), or change port under [{}]",
    errno.EACCES: "set port under [{}] to 1024 or more, or give the service CAP_NET_BIND_SERVICE",
}
_WRONG_HOST = 'set host under [{}] to an address of this machine, or to "0.0.0.0" for all of them'


def listen(host: str, port: int, section: str) -> socket.socket:
    """`section` is where the config gives the address. Raises ContournodeError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=128, dualstack_ipv6=host == "::")
    except OSError as error:
        number = error.errno or 0
        cause, remedy = os.strerror(number) if number > 0 else "unknown host", _REMEDIES.get(number, _WRONG_HOST)
        raise ContournodeError(f"Cannot listen on {host} port {port} ({cause}); {remedy.format(section)}.") from None
