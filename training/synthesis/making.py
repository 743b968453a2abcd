"""Running the generators over a data set's good training photos."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from flawlens.errors import DataError, FlawlensError
from flawlens.images import decode
from flawlens.inspector import Inspector
from flawlens.manifest import RESERVED_NAMES
from flawlens.parallel import parallel_map
from flawlens.spreadsheet import fold
from training.data.folders import MASKS_FOLDER, RESERVED_FOLDERS
from training.data.labels import spoken
from training.data.samples import GOOD, SYNTHETIC_PREFIX, ConceptSpec, Dataset, Sample
from training.data.splits import by_kind
from training.evaluation.localisation import open_mask
from training.fingerprints import fingerprint
from training.options import TrainOptions
from training.progress import Progress
from training.synthesis.generator import Discarded, Generator, Made
from training.synthesis.painters import PAINTERS, Painted, painter_for
from training.synthesis.transplant import Transplanted, locate_defect

if TYPE_CHECKING:
    from training.pipeline import VisualCache

EACH = 30
ATTEMPTS = 3
DONORS_EACH = 10


class NothingMadeError(FlawlensError):
    pass


@dataclass(frozen=True)
class Synthesis:
    samples: list[Sample]
    discarded: Counter[str]
    stopped_by: str | None  # a service that fails halfway does not cost the pictures already paid for


def named_defects(dataset: Dataset, names: Sequence[str], painted: bool) -> list[ConceptSpec]:
    known = {fold(concept.name): concept for concept in dataset.concepts}
    defects = [known.setdefault(fold(name), ConceptSpec(fold(name), spoken(name), "defect")) for name in names]
    for defect in defects:
        if defect.kind != "defect" or fold(defect.name) in (GOOD, *RESERVED_NAMES, *RESERVED_FOLDERS):
            raise DataError(f"'{defect.name}' cannot be the name of a defect")
        if painted and not painter_for(defect.name):
            raise DataError(f"The offline generator cannot paint '{defect.name}'. It paints: {', '.join(PAINTERS)}")
    return list(dict.fromkeys(defects))


def offline_generators(
    dataset: Dataset,
    defects: Sequence[ConceptSpec],
    options: TrainOptions,
    progress: Progress,
    cache: "VisualCache | None" = None,
) -> list[Generator]:
    real = by_kind(sample for sample in dataset.train if sample.defective and not sample.synthetic)
    donors = [sample for samples in real.values() for sample in samples[:DONORS_EACH]]
    masks = {sample: Image.fromarray(open_mask(sample.mask)) for sample in donors if sample.mask}
    if unmasked := [sample for sample in donors if not sample.mask]:
        from training.pipeline import train  # PyTorch takes longer to load than the rest takes to run

        with tempfile.TemporaryDirectory() as folder:
            good = replace(dataset, train=tuple(sample for sample in dataset.train if not sample.defective))
            inspector = Inspector(train(good, Path(folder, "good"), options, progress, cache).bundle.folder)
        masks |= {sample: mask for sample in unmasked if (mask := locate_defect(inspector, sample))}
    return [Painted(defects), Transplanted(masks)]


def synthesize(
    dataset: Dataset,
    generators: Sequence[Generator],
    photos_folder: Path,
    masks_root: Path,
    each: int,
    seed: int,
    progress: Progress,
) -> Synthesis:
    """Writes `each` pictures of every type that each generator can make. Test photos take no part."""
    sources = [sample for sample in dataset.train if not sample.defective and not sample.synthetic]
    if not sources:
        raise DataError(f"{dataset.root} has no good training photos to put defects on")
    jobs = [(g, kind) for _, g in product(range(each), generators) for kind in g.kinds]
    reasons: list[str] = []
    failures: list[str] = []

    def make(number: int) -> Sample | None:
        (generator, kind), random = jobs[number], np.random.default_rng([seed, number])
        for _ in range(ATTEMPTS):
            if failures:
                break
            source = sources[random.integers(len(sources))]
            try:
                made = generator.make(decode(source.path), kind, random)
            except Discarded as reason:
                reasons.append(str(reason))
            except FlawlensError as error:
                failures.append(str(error))
            else:
                origin = f"Synthetic: {generator.name}, on {source.path.name}"
                return _save(
                    made,
                    kind,
                    f"{SYNTHETIC_PREFIX}{number:04}-{fingerprint(source.path)}",
                    origin,
                    photos_folder,
                    masks_root,
                )
        return None

    samples: list[Sample] = []
    try:
        samples.extend(filter(None, progress(parallel_map(make, range(len(jobs))), "Making defects", len(jobs))))
    except KeyboardInterrupt:
        failures.append("It was interrupted.")
    if not samples:
        if failures:
            raise FlawlensError(failures[0])
        raise NothingMadeError(f"Every attempt was discarded: {', '.join(sorted(set(reasons)))}")
    for stray in set(photos_folder.glob(f"*/{SYNTHETIC_PREFIX}*")) - {sample.path for sample in samples}:
        stray.unlink()  # it was in work at the interruption, and has no labels
    return Synthesis(samples, Counter(reasons), next(iter(failures), None))


def _save(made: Made, kind: str, stem: str, origin: str, photos_folder: Path, masks_root: Path) -> Sample:
    folder = "".join(letter if letter.isalnum() or letter in " -" else "_" for letter in kind)
    folder = made.donor.kind if made.donor else folder
    path, mask = photos_folder / folder / f"{stem}.png", masks_root / MASKS_FOLDER / folder / f"{stem}_mask.png"
    note = PngInfo()
    note.add_text("Comment", origin)
    for picture, target in ((made.picture, path), (made.mask.convert("L"), mask)):
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            picture.save(file, "PNG", pnginfo=note, compress_level=1)
    # A graft shows its donor's defect, so no split may part the two.
    return Sample(path, kind, made.donor.group if made.donor else str(path), made.concepts, mask)
