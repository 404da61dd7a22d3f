"""Telling targets from the organs and aids that are named after them."""

import re

from contournode.anatomy.catalogue import CATALOGUE, UNIONS
from contournode.anatomy.structures import Structure, organ_name, spelling_key

TARGET_KINDS = ("GTV", "CTV", "ITV", "PTV")

_TARGET = re.compile(r"[GCP]TV|(?<![A-Z])ITV", re.I)
# After a side, a lobe or a modality, a hyphen is no minus sign.
_PLACE = r"[LR]T?|LEFT|RIGHT|[LR][ULM]L|LN|NODE|NODAL|PRIMARY|BOOST|PET|CT|MRI?|4D"
_LEADING_TARGET = re.compile(rf"[\W\d_]*(?:(?:{_PLACE})\d*-)?I?({_TARGET.pattern})", re.I)
_RELATION = re.compile(r"-|(?<![a-z])(minus|sub|less|without|w/?o|ex|excl|not?|non|in|out|outside|ring)(?![a-z])", re.I)
# A margin is GTV+5 or GTV1+2cm, where GTV1+2 and GTVn_4R+7 list lesions or nodal stations.
_AID = re.compile(r"^z|^\D*\+ ?\d|\+ ?[\d.,]+ ?[mc]m|(?-i:(?<![a-z])ring|tvring|Ring|RING)|shell", re.I)
# Only of the default structures: LN_GTV and Sternum_GTV are tumours.
_ORGANS = tuple({e.name.partition("_")[0].casefold() for e in (*CATALOGUE.values(), *UNIONS.values()) if e.by_default})


def leading_target(name: str) -> str | None:
    """As in GTVp, iGTV, 1_PTV or PTV-GTV: TG-263 starts a target's name with its kind."""
    found = _LEADING_TARGET.match(name)
    return found and found[1].upper()


def target_in(name: str) -> str | None:
    """Also as in Boost_PTV, but not Lungs-GTV or Heart_in_PTV."""
    found = _TARGET.search(name)
    is_its_own = found and not _RELATION.search(re.sub("(?<=[a-z])(?=[A-Z])", " ", name[: found.start()]))
    return leading_target(name) or (found[0].upper() if found and is_its_own else None)


def target_kind(roi: Structure) -> str | None:
    """Of another system's ROI. Many exports give every ROI one type, so a name that says what it is comes first."""
    is_an_organs = roi.name.casefold().startswith(tuple(organ for organ in _ORGANS if len(organ) > 1))
    if organ_name(roi.name) or (is_an_organs and _TARGET.search(roi.name) and not target_in(roi.name)):
        return None
    is_an_aid = _AID.search(roi.name) or roi.interpreted_type in ("AVOIDANCE", "CONTROL", "DOSE_REGION")
    # Tumour that stays in the lungs is the worse mistake, so the type GTV is believed of an aid's name too.
    if is_an_aid and (roi.interpreted_type != "GTV" or target_in(roi.name.lstrip("zZ")) not in (None, "GTV")):
        return None
    typed = roi.interpreted_type if roi.interpreted_type in TARGET_KINDS else None
    return leading_target(roi.name) or typed or (None if is_an_organs else target_in(roi.name))


def fills(roi: Structure, placeholder: str) -> bool:
    """A placeholder called GTV stands for every GTV, and any other for the ROI of its name."""
    kind = target_kind(roi)
    # DICOM has no type for an ITV. One that is typed GTV is the tumour over the breath.
    is_moving_gtv = (kind, roi.interpreted_type, placeholder) == ("ITV", "GTV", "GTV")
    return kind == placeholder or is_moving_gtv or spelling_key(roi.name) == spelling_key(placeholder)
