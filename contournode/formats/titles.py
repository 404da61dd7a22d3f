"""What a file says of itself, where a person picks it from a list."""

from collections.abc import Sequence
from dataclasses import dataclass

from contournode.results import NoteKind, StructureSet

LABEL_CHARACTERS = 16


@dataclass(frozen=True)
class Titles:
    label: str = "AutoContours"
    name: str = "Auto contours"
    description: str = ""
    shorter_labels: tuple[str, ...] = ()  # for when a mark takes the room; each still tells scan and template apart

    def marked(self, result: StructureSet) -> "Titles":
        """With what must be seen at a glance put first, where no limit on length can cut it off."""
        is_unevaluated = any(note.kind is NoteKind.UNEVALUATED_MODEL for note in result.notes)
        label, name = {
            (False, False): ("", ""),
            (True, False): ("PARTIAL_", "PARTIAL: "),
            (False, True): ("UNEVAL_", "UNEVALUATED MODEL: "),
            (True, True): ("PART_UNEVAL_", "PARTIAL, UNEVALUATED MODEL: "),
        }[result.is_partial, is_unevaluated]
        description = " ".join(filter(None, (*result.summary, self.description)))
        labels = [label + each for each in (self.label, *self.shorter_labels)]
        return with_first_that_fits(labels, name + self.name, description)

    def replacing(self, uid: str | None) -> "Titles":
        if uid is None:
            return self
        labels = [f"{each}_new" for each in (self.label, *self.shorter_labels)]
        last_resort = self.shorter_labels[-1:] or [f"{self.label[: LABEL_CHARACTERS - 4].rstrip('_')}_new"]
        return with_first_that_fits(
            [*labels, *last_resort],
            f"{self.name[:42]}, replaces earlier set",
            f"Replaces the earlier structure set {uid}. {self.description}".strip(),
        )


def with_first_that_fits(labels: Sequence[str], name: str, description: str) -> Titles:
    first = next((place for place, label in enumerate(labels) if len(label) <= LABEL_CHARACTERS), 0)
    return Titles(labels[first], name, description, tuple(labels[first:]) if len(labels) > 1 else ())
