"""A person who has proved who they are, and what they may do."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto


class Role(StrEnum):
    """Each may do all that those before it may."""

    VIEW = "view"
    REVIEW = "review"
    OPERATE = "operate"

    def includes(self, other: "Role") -> bool:
        return list(Role).index(self) >= list(Role).index(other)


class LoginKind(Enum):
    SHARED = auto()
    LOCAL = auto()
    DIRECTORY = auto()


@dataclass(frozen=True)
class Identity:
    name: str
    role: Role
    kind: LoginKind
    proof: str = field(default="", repr=False)  # the password's hash, or the directory entry's DN

    @property
    def account(self) -> str | None:
        return None if self.kind == LoginKind.SHARED else self.name
