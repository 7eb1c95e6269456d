"""What a reader is asked for, and the rules for splits and targets that all readers share."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from widelimit.core.errors import FileFormatError

SPLIT_WORDS = "training|train|testing|test|validation|valid|val|dev"
_TARGET_NAMES = ("y", "label", "labels", "target", "targets", "class")


def split_name(word: str) -> str:
    return word.lower().removesuffix("ing")


@dataclass(frozen=True)
class Request:
    path: Path
    target: str | None = None
    split: str | None = None
    usual_split: str = "train"
    labelled: bool = True  # False skips the targets, so that they cannot stop a prediction

    def problem(self, cause: str) -> FileFormatError:
        return FileFormatError(f"{self.path}: {cause}")

    def choose_split(self, available: Collection[str]) -> str | None:
        """None if the data has no splits."""
        if not available and self.split is None:
            return None
        wanted = split_name(self.split or self.usual_split)
        if wanted not in available:
            remedy = (
                f"Choose one of {', '.join(sorted(available))} with" if available else "It has no splits: leave out"
            )
            raise self.problem(f"there is no split called '{wanted}'. {remedy} --split (split= in Python).")
        return wanted

    def choose_target(self, names: Collection[str], declared: Collection[str] = ()) -> str | None:
        """The target's name among `names`, which exclude the inputs. None if there is nothing it could be."""
        if not self.labelled:
            return None
        if self.target is not None:
            if self.target not in names:
                raise self.problem(f"there is no target called '{self.target}'. It has: {', '.join(names) or 'none'}.")
            return self.target
        candidates = [name for name in names if name.lower() in _TARGET_NAMES] or list(declared)
        if len(candidates) > 1:
            raise self.problem(f"the target could be {' or '.join(candidates)}. Say which with --target (target=).")
        return candidates[0] if candidates else None
