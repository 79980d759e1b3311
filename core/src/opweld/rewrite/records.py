"""What a pass did, and what it declined to do."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Rewrite:
    rule: str
    node: str
    op: str


@dataclass(frozen=True)
class Refusal:
    node: str
    op: str
    reason: str


@dataclass
class PassReport:
    name: str
    plugin: str
    seconds: float = 0.0
    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Refusal] = field(default_factory=list)

    @property
    def applied(self) -> int:
        return len(self.rewrites)
