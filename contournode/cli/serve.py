"""`contournode serve`."""

from functools import partial

from contournode.cli.options import ConfigOption
from contournode.config import load_config


def serve(config: ConfigOption = None) -> None:
    """Run the node: receive CT, contour it, and deliver the structure sets."""
    settings = load_config(config)

    from contournode.api import Contourer
    from contournode.service import node

    node.serve(settings, partial(Contourer, settings))
