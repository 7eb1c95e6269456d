"""The flags, in groups. None means that the user left the choice to us."""

from dataclasses import dataclass
from pathlib import Path

READING_FLAGS = ("target", "split", "encoding", "delimiter", "decimal", "dates", "header", "sheet")


@dataclass(frozen=True)
class Recipe:
    """What is fitted."""

    task: str | None
    net: str | None
    activation: str | None
    kind: str | None
    features: int | None
    width: int | None
    patches: bool
    preprocess: str
    size: str | None
    keep: tuple[str, ...]
    ridge: str
    flips: bool
    solver: str | None
    time: float | None
    block_size: int | None
    limit: int | None
    seed: int


@dataclass(frozen=True)
class Placement:
    """Where and whether the work runs. It does not change the model."""

    engine: str
    memory: str | None
    store: Path | None
    scheduler: str | None
    dry_run: bool

    @property
    def settings(self) -> dict[str, object]:
        """An estimator's."""
        return {"store": self.store, "client": self.scheduler, "memory": self.memory}
