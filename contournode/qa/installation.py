"""What decides the contours, apart from the scan: the versions, the weights, the config and the device."""

import hashlib
import json
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Self

from contournode import __version__
from contournode.config import Config
from contournode.config.templates import SHIPPED
from contournode.model.device import has_fast_bfloat16, has_fast_integers
from contournode.model.folder import model_version, models_in_service, read_manifest
from contournode.model.stage import FrozenModel

_LIBRARIES = ("torch", "numpy", "scipy", "shapely", "contourpy", "pydicom")
_CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Difference:
    part: str  # a field of Installation
    item: str
    before: str | None
    now: str | None


class Installation(FrozenModel):
    version: dict[str, str]
    weights: dict[str, str]
    config: dict[str, str]
    device: dict[str, str]

    @classmethod
    def of(cls, config: Config, template: str | None, device_name: str) -> Self:
        libraries = {name: version(name) for name in _LIBRARIES}
        folders = models_in_service(config.contouring)
        return cls(
            version={"contournode": __version__, "Python": platform.python_version(), **libraries},
            weights={role: model_version(folder, read_manifest(folder)) for role, folder in folders.items()},
            config=dict(_settings(config, template)),
            device={"kind": device_name, "name": _processor(device_name), "precision": _precision(device_name)},
        )

    def differences_from(self, earlier: "Installation") -> list[Difference]:
        return [
            Difference(part, item, before.get(item), now.get(item))
            for (part, before), (_, now) in zip(earlier, self, strict=True)
            for item in before | now
            if before.get(item) != now.get(item)
        ]


def _settings(config: Config, template_in_use: str | None) -> Iterator[tuple[str, str]]:
    """Those that bear on contours. A digest stands for each template and rule."""
    for key, value in config.contouring.model_dump(mode="json").items():
        if value not in (None, []):
            yield f"contouring.{key}", value if isinstance(value, str) else json.dumps(value)
    for name, template in config.templates.items():
        if name == template_in_use or template != SHIPPED.get(name):
            yield f"template {name}", _digest(template.model_dump_json(exclude_defaults=True))
    for number, rule in enumerate(config.rules, 1):
        yield f"rule {number}", _digest(rule.model_dump_json(exclude_defaults=True))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _precision(device_name: str) -> str:
    """Of the models that allow less than single. A virtual machine can hide instructions under a processor's name."""
    if device_name == "cuda":
        return "float16"
    floats = "bfloat16" if has_fast_bfloat16() else "float32"
    return f"{floats} and 8-bit integers" if has_fast_integers() else floats


def _processor(device_name: str) -> str:
    if device_name == "cuda":
        import torch

        return torch.cuda.get_device_name()
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
