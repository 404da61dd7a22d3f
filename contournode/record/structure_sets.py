"""Which of the structure sets on one CT is the current one."""

from collections.abc import Sequence

from contournode.anatomy.targets import TARGET_KINDS
from contournode.record.headers import StructureSetHeader


def ranked(sets: Sequence[StructureSetHeader]) -> list[StructureSetHeader]:
    """The current one first: approved before unapproved, then a successor before its predecessor, then the newest."""

    def merit(each: StructureSetHeader) -> tuple[object, ...]:
        approval = {"APPROVED": 2, "REJECTED": 0}.get(each.approval, 1)
        is_replaced = any(each.uid in other.predecessor_uids for other in sets if other.approval != "REJECTED")
        dates = [date for date in each.dates if date]
        return approval, not is_replaced, dates, len(each.roi_names), each.digest, each.uid

    return sorted(sets, key=merit, reverse=True)


def are_tied(sets: Sequence[StructureSetHeader]) -> bool:
    """Whether nothing that they state says which of the first two is the current one."""
    first, *others = ranked(sets)
    return any(
        (other.approval, other.dates) == (first.approval, first.dates)
        and other.digest != first.digest
        and other.uid not in first.predecessor_uids
        for other in others[:1]
    )


def with_targets(sets: Sequence[StructureSetHeader]) -> StructureSetHeader | None:
    """The current one among those that hold the physician's targets.

    A set replaces one with a GTV only if it has a GTV too, or one of its other targets. So a couch or a PTV alone,
    however new, removes nothing.
    """
    usable = [each for each in ranked(sets) if each.approval != "REJECTED"]
    for kinds in (("GTV",), TARGET_KINDS):
        if holder := next((each for each in usable if any(kind in kinds for kind, _ in each.targets)), None):
            return next(each for each in usable if set(each.targets) & set(holder.targets))
    return next(iter(usable), None)
