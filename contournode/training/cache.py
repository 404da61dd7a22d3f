"""The folder of prepared cases. Once it is filled, training needs neither the data nor the DICOM libraries."""

import hashlib
import json
import zlib
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile

from contournode.errors import ConfigError, ContournodeError, needing_extra
from contournode.training.case import Case, read_case, write_case
from contournode.training.recipe import Recipe
from contournode.training.selection import TrainingSplit

if TYPE_CHECKING:
    from contournode.training.listing import Listed

_STAMP = "recipe.json"
_SELECTION = "selection.json"
_DIGEST, _PICTURE = ".sha256", ".png"  # beside each case
Report = Callable[[str], None]


def _stamp(recipe: Recipe) -> str:
    return recipe.model_dump_json(
        include={"labels", "cache_spacing_mm", "cache_margin_mm", "thicken_mm", "sources"}, exclude_defaults=True
    )


def _stored_stamp(cache: Path) -> str | None:
    return (cache / _STAMP).read_text(encoding="utf-8") if (cache / _STAMP).exists() else None


def is_cache(folder: Path) -> bool:
    """Whether `fill_cache` has worked in this folder, even if it was stopped."""
    has_cases = any(digest.with_suffix(".npz").exists() for digest in folder.glob(f"*/*{_DIGEST}"))
    return has_cases or (_stored_stamp(folder) or "").startswith('{"labels":')


def fill_cache(
    cache: Path, recipe: Recipe, data: Path, report: Report, *, structures: Sequence[str] = (), mr: Path | None = None
) -> None:
    """Make the cache hold the patients as their files are now."""
    from contournode.training.listing import list_patients

    patients, selection = list_patients(data, recipe, report, structures, mr)
    recipe = selection.applied_to(recipe) if selection else recipe
    wanted = {cache / patient.source.name / f"{patient.listed_as}.npz": patient for patient in patients}
    cache.mkdir(parents=True, exist_ok=True, mode=0o700)
    # The stamp comes back last, so that a cache whose filling was stopped is not trained on.
    for name in (_STAMP, _SELECTION):
        (cache / name).unlink(missing_ok=True)
    for unwanted in {digest.with_suffix(".npz") for digest in cache.glob(f"*/*{_DIGEST}")} - wanted.keys():
        _forget(unwanted)
    for path, patient in wanted.items():
        try:
            _prepare(patient, path, recipe, report)
        except ConfigError:
            raise
        except (ContournodeError, OSError) as error:
            _forget(path)
            report(f"{patient.name} is skipped: {error}")
    if selection:
        (cache / _SELECTION).write_text(selection.model_dump_json(), encoding="utf-8")
    (cache / _STAMP).write_text(_stamp(recipe), encoding="utf-8")


def _prepare(patient: "Listed", path: Path, recipe: Recipe, report: Report) -> None:
    from contournode.training.preparing import read_patient

    digest_path, picture = path.with_suffix(_DIGEST), path.with_suffix(_PICTURE)
    digest = _digest(patient, recipe)
    is_current = path.exists() and digest_path.exists() and digest_path.read_bytes() == digest
    # An MR that failed left no picture. It is tried again, so that every run reports it.
    if is_current and picture.exists() == bool(patient.mr):
        return
    report(f"Preparing {patient.name}")
    _forget(path)
    path.parent.mkdir(exist_ok=True)
    digest_path.touch()  # first: it shows that the files of this name are ours
    case = read_patient(patient, recipe)
    if patient.mr:
        with needing_extra("train", "Registering an MR"):
            from contournode.training.mr import with_mr
        case = with_mr(case, patient.mr, picture, report)
    write_case(path, case)
    digest_path.write_bytes(digest)


def _digest(patient: "Listed", recipe: Recipe) -> bytes:
    """Of all that the case is made from. Dates would not do: the corrected export may be older than the cache."""
    digest = hashlib.sha256(f"{_stamp(recipe)}{json.dumps(patient.drawn_as)}".encode())
    mr = [patient.mr, *sorted(patient.mr.glob("*"))] if patient.mr else []
    for path in [*patient.ct, patient.contours, *mr]:
        if path and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest().encode()


def _forget(path: Path) -> None:
    for suffix in (_PICTURE, path.suffix, _DIGEST):
        path.with_suffix(suffix).unlink(missing_ok=True)


def as_cached(cache: Path, recipe: Recipe) -> Recipe:
    """The recipe with the structures and split of the data set that filled the cache, if one did."""
    if not (cache / _SELECTION).exists():
        return recipe
    selection = TrainingSplit.model_validate_json((cache / _SELECTION).read_bytes())
    return selection.applied_to(recipe)


def read_cache(cache: Path, recipe: Recipe) -> list[Case]:
    if _stored_stamp(cache) != _stamp(recipe):
        raise ConfigError(f"{cache} holds no patients prepared for this recipe; give their folder with --data.")
    return [_read(path) for path in sorted(cache.glob("*/*.npz")) if path.stem not in recipe.test]


def cached_patients(cache: Path, labels: Sequence[str], patients: Container[str]) -> list[Case]:
    """Nobody, if the cache has since been filled for other structures: its numbers would then mean other ones."""
    stamp = _stored_stamp(cache)
    if stamp is None or json.loads(stamp)["labels"] != list(labels):
        return []
    return [_read(path) for path in sorted(cache.glob("*/*.npz")) if path.stem in patients]


def _read(path: Path) -> Case:
    try:
        return read_case(path)
    except (BadZipFile, EOFError, ValueError, KeyError, zlib.error) as error:
        raise ContournodeError(f"{path} is damaged; delete it, and run `train` again with --data.") from error
