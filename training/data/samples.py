from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from flawlens.manifest import ConceptKind

GOOD = "good"
SYNTHETIC_PREFIX = "synthetic-"  # of the file's name, so that the mark goes wherever the file does


@dataclass(frozen=True)
class ConceptSpec:
    name: str
    description: str
    kind: ConceptKind


@dataclass(frozen=True)
class Sample:
    path: Path
    kind: str  # GOOD, or the defect type
    group: str  # photos of one physical part or spot share it
    concepts: Mapping[str, bool] = field(default_factory=dict, compare=False)  # absent means not labelled
    mask: Path | None = None
    doubted: bool = False  # a good part that a model held, so no fair sample of good parts

    @property
    def defective(self) -> bool:
        return self.kind != GOOD

    @property
    def synthetic(self) -> bool:
        return self.path.name.startswith(SYNTHETIC_PREFIX)

    @property
    def made_from(self) -> str | None:
        """The fingerprint of the good photo under a synthetic defect, which ends its name."""
        return self.path.stem.rpartition("-")[2] if self.synthetic else None


@dataclass(frozen=True)
class Dataset:
    root: Path
    concepts: tuple[ConceptSpec, ...]
    train: tuple[Sample, ...]
    test: tuple[Sample, ...] = ()
    labelled_by_model: str | None = None

    @property
    def name(self) -> str:
        return self.root.resolve().name
