"""Which of the structure sets on one CT is the current one."""

from collections.abc import Sequence

from contournode.anatomy.targets import TARGET_KINDS
from contournode.record.objects import StructureSetHeader
from contournode.record.reasons import RecordNote, RecordReason
from contournode.spreadsheets import plain


def ranked(sets: Sequence[StructureSetHeader]) -> list[StructureSetHeader]:
    """The current one first: approved before unapproved, then a successor before its predecessor, then the newest."""
    standing = not_rejected(sets)

    def merit(each: StructureSetHeader) -> tuple[object, ...]:
        is_replaced = any(each.uid in other.predecessor_uids for other in standing if other.uid != each.uid)
        dates = [date for date in each.dates if date]
        return each in standing, each.is_approved, not is_replaced, dates, len(each.roi_names), each.digest, each.uid

    return sorted(sets, key=merit, reverse=True)


def not_rejected(sets: Sequence[StructureSetHeader]) -> list[StructureSetHeader]:
    """A set may keep its UID when it is rejected, and its earlier exports are then rejected too."""
    rejected = [each for each in sets if each.approval == "REJECTED"]
    return [each for each in sets if not any(no.uid == each.uid and no.dates >= each.dates for no in rejected)]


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

    A set replaces one with a GTV only if it has a GTV too, or is its next version and keeps another of its targets.
    So a couch or a PTV alone, however new, removes nothing.
    """
    usable = not_rejected(ranked(sets))
    for kinds in (("GTV",), TARGET_KINDS):
        if holder := next((each for each in usable if any(kind in kinds for kind, _ in each.targets)), None):
            return next(each for each in usable if _follows(each, holder) and set(each.targets) & set(holder.targets))
    return next(iter(usable), None)


def doubt_about_targets(sets: Sequence[StructureSetHeader]) -> RecordNote | None:
    """Why the set that `with_targets` chooses may not be all that the physician meant."""
    if (used := with_targets(sets)) is None:
        return None
    others = [each for each in not_rejected(ranked(sets)) if each.targets and each.digest != used.digest]
    names = {name for each in others if not _follows(used, each) for _, name in each.targets}
    if left_out := sorted(names - {name for _, name in used.targets}):
        return RecordNote(RecordReason.TARGETS_LEFT_OUT, ", ".join(plain(name[:64]) for name in left_out))
    return RecordNote(RecordReason.CLINIC_SETS_TIED) if any(are_tied([used, each]) for each in others) else None


def _follows(later: StructureSetHeader, earlier: StructureSetHeader) -> bool:
    return earlier.uid in (later.uid, *later.predecessor_uids)
