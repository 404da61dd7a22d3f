"""The GPU, and every model that the config names."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

from contournode.config import Config, Route
from contournode.errors import ConfigError
from contournode.model.device import choose_device, why_no_gpu
from contournode.model.folder import BUNDLED, Model, load_model, models_in_service
from contournode.model.registry import ModelRegistry
from contournode.service.checks.check import Check

_NVIDIA_DEVICE = Path("/dev/nvidiactl")


def check_device(wanted: str) -> Check:
    try:
        device = choose_device(wanted)
    except ConfigError as error:
        return Check("failed", "GPU", str(error))
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info()
        return Check("ok", "GPU", f"{torch.cuda.get_device_name()} works, and has {free_bytes / 1e9:.1f} GB free.")
    if wanted == "cpu":
        return Check("ok", "GPU", 'The device is "cpu", so none is used.')
    if trouble := why_no_gpu():
        remedy = 'free its memory, install a torch built for this card, or set device = "cpu"'
        return Check("warning", "GPU", f"The CPU will be used, because {trouble}; {remedy}.")
    if _NVIDIA_DEVICE.exists():
        remedy = f"update the driver for CUDA {torch.version.cuda}" if torch.version.cuda else "install its CUDA build"
        return Check("warning", "GPU", f"There is an NVIDIA GPU that torch {torch.__version__} cannot use; {remedy}.")
    return Check("ok", "GPU", f"There is none, so torch {torch.__version__} works on the CPU.")


def check_models(config: Config) -> Iterator[Check]:
    routes = [config.route_of(rule) for rule in (None, *config.rules) if not (rule and rule.skip)]
    used_by_route = [models_in_service(route.contouring).values() for route in routes]
    loaded: set[Path] = set()
    for folder in dict.fromkeys([BUNDLED / "thoracic", *(folder for used in used_by_route for folder in used)]):
        try:
            yield _check_model(load_model(folder, torch.device("cpu")), folder)  # the GPU is left to a running node
            loaded.add(folder)
        except ConfigError as error:
            yield Check("failed", f"model {folder.name}", str(error))
    if config.contouring.crf == "pydensecrf" and find_spec("pydensecrf") is None:
        yield Check("failed", "CRF", 'pydensecrf is missing; install that extra, or set crf = "torch".')
    for route, used in zip(routes, used_by_route, strict=True):
        if loaded >= set(used):
            yield from _check_route(route)


def _check_model(model: Model, folder: Path) -> Check:
    manifest, place = model.manifest, "the package" if folder.parent == BUNDLED else folder
    doubts = []
    if manifest.failed:
        doubts.append(f"It failed validation for {', '.join(manifest.failed)}, which it will not deliver.")
    if manifest.unevaluated:
        which = f" for {', '.join(manifest.unevaluated)}" if manifest.accuracy else ""
        doubts.append(f"It is unevaluated{which}, and each set will say so; run `contournode evaluate --record`.")
    words = " ".join([f"{model.version} loads from {place}.", *doubts])
    return Check("warning" if doubts else "ok", f"model {folder.name}", words)


def _check_route(route: Route) -> Iterator[Check]:
    subject = f"rule {route.rule}" if route.rule else "models"
    try:
        registry = ModelRegistry(route.contouring)
    except ConfigError as error:
        yield Check("failed", subject, str(error))
        return
    if route.template is None:
        return
    drawn = set(registry.names) - {name for name, member in registry.drawn_by.items() if name in member.manifest.failed}
    if lacking := ", ".join(sorted(route.template.needs - drawn)):
        remedy = "change the template, the models, or cardiac_substructures"
        yield Check("failed", subject, f"Its template needs {lacking}, which its models lack; {remedy}.")
    else:
        yield Check("ok", subject, "Its models draw everything that its template needs.")
