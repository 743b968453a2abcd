"""Adapting the live model of a running server from its recent parts, through the REST API."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from flawlens.client import Client, ServiceError
from flawlens.manifest import OTHER
from flawlens.parallel import parallel_map
from flawlens.records import TRIAL_STATION, Summary
from training.adaptation.intake import Incoming
from training.adaptation.step import Adapted, NothingToLearnError, Request, adapt
from training.data.samples import GOOD
from training.progress import Progress

DEFECTIVE = "defective"
DOWNLOADS = 4


@dataclass
class Line:
    client: Client
    model: str
    recent: int
    _last: object = None

    def step(self, request: Request, out: Path | None, progress: Progress) -> tuple[Adapted, bool]:
        """The new version, and whether the server has put it live."""
        live = self.client.model(self.model)
        recent, earlier = self._recent()
        summaries = [*earlier, *recent]
        earlier_ids = {summary.id for summary in earlier}
        state = {(summary.id, summary.revision) for summary in summaries}
        if state == self._last:
            raise NothingToLearnError("There is nothing to learn from: no part is new or newly reviewed.")
        with TemporaryDirectory() as temporary:
            folder = Path(temporary)
            self.client.download_bundle(self.model, live.version, folder / "live" / self.model)
            fetched = parallel_map(
                lambda summary: self._fetch(summary, folder, summary.id in earlier_ids), summaries, DOWNLOADS
            )
            stream = list(filter(None, progress(fetched, "Fetching parts", len(summaries))))
            asked = replace(request, stream=stream, thresholds=live.thresholds)
            adapted = adapt(folder / "live" / self.model, out or folder / "adapted", asked, progress)
            now_live = self.client.propose_bundle(self.model, adapted.bundle).version
        self._last = state
        return adapted, now_live == adapted.bundle.version

    def _recent(self) -> tuple[list[Summary], list[Summary]]:
        """The last parts, and the last reviewed ones from before them, since reviews lag. Oldest first."""

        def newest(**filters: bool) -> Iterator[Summary]:
            found = islice(self.client.search(model=self.model, **filters), self.recent)
            return (summary for summary in found if summary.station != TRIAL_STATION and not summary.reason)

        recent = list(newest())[::-1]
        shown = {summary.id for summary in recent}
        return recent, [summary for summary in newest(reviewed=True) if summary.id not in shown][::-1]

    def _fetch(self, summary: Summary, folder: Path, is_earlier: bool) -> Incoming | None:
        path = folder / f"{int(summary.id, 16):032x}"
        try:
            path.write_bytes(self.client.image(summary.id))
        except ServiceError as error:
            if error.status == 404:  # retention has removed it
                return None
            raise
        if not summary.revision:
            return Incoming(path)
        record = self.client.get(summary.id)
        answers = {c.name: c.override for c in record.concepts if c.override is not None and c.name != OTHER}
        if not record.review:  # the inspector has not finished with it
            return None
        return Incoming(path, GOOD if record.verdict == "pass" else DEFECTIVE, record.part, answers, is_earlier)
