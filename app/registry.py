"""Which version of each model takes traffic, and at which thresholds."""

import logging
import threading
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from sqlalchemy import func, select

from app.model_log import ModelLog
from app.refusals import ConflictError, NotFoundError, UnavailableError
from app.schemas import ModelDetail, VersionInfo
from app.settings import Settings
from app.storage.stores import CACHED_VERSIONS, Stores
from app.storage.tables import model_changes, versions
from flawlens.bundle import MANIFEST, Bundle
from flawlens.decision import Judge
from flawlens.errors import BundleError, FlawlensError
from flawlens.inspector import Inspector
from flawlens.manifest import Thresholds
from flawlens.records import ModelState
from flawlens.result import ModelReference

logger = logging.getLogger(__name__)

_NEWEST_CHANGE = select(func.max(model_changes.c.seq))


@dataclass(frozen=True)
class LiveModel:
    inspector: Inspector
    thresholds: Thresholds


class Registry:
    """The database holds the state. This keeps the models that it names loaded."""

    def __init__(self, settings: Settings, stores: Stores) -> None:
        self._settings, self._database, self._bundles = settings, stores.database, stores.bundles
        self._live: dict[str, LiveModel] = {}
        self._unloadable: dict[str, str] = {}
        self._synced: int | None = None
        self._changing = threading.RLock()
        self.folder_problems: dict[str, str] = {}
        self.bundle = stores.bundles.open
        self.judge = lru_cache(CACHED_VERSIONS)(lambda name, version: Judge(self.bundle(version), name))

    @property
    def problems(self) -> dict[str, str]:
        return self._unloadable | self.folder_problems

    def live(self, name: str) -> LiveModel:
        if model := self._live.get(name):
            return model
        if problem := self.problems.get(name):
            raise UnavailableError(problem)
        raise NotFoundError(f"No model is named '{name}'. Being served: {', '.join(self.names()) or 'none'}")

    def names(self) -> list[str]:
        return sorted(self._live)

    def log(self, name: str) -> ModelLog:
        with self._database.read() as connection:
            return ModelLog.read(connection, name)

    def state(self, name: str) -> ModelState:
        model = self.live(name)
        version = model.inspector.bundle.version
        return ModelState(name=name, version=version, thresholds=model.thresholds, problem=self.problems.get(name))

    def detail(self, name: str, newest: int | None = None) -> ModelDetail:
        state, log = self.state(name), self.log(name)
        shown = [v for place, v in enumerate(log.added) if newest is None or place < newest or v == state.version]
        known = [
            VersionInfo(
                version=v, added_at=log.added[v], manifest=self._bundles.manifest(v), was_served=log.was_served(v)
            )
            for v in shown
        ]
        return ModelDetail(**dict(state), versions=known, changes=log.changes)

    def known_bundle(self, name: str, version: str) -> Bundle:
        if version not in self.log(name).added:
            raise NotFoundError(f"'{name}' has no version {version}.")
        return self.bundle(version)

    def sync(self, retry: bool = False, ready: Inspector | None = None) -> None:
        """Follow the log. A version that cannot be loaded stops its model here, since the others have moved on."""
        with self._database.read() as connection:
            newest = connection.scalar(_NEWEST_CHANGE)
        if newest == self._synced and not (retry and self._unloadable):
            return
        with self._changing:
            with self._database.read() as connection:
                names = connection.scalars(select(versions.c.model).distinct()).all()
            for name in names:
                try:
                    self._follow(name, ready)
                    self._unloadable.pop(name, None)
                except (BundleError, OSError) as error:
                    self._unloadable[name] = str(error)
                    self._live.pop(name, None)
            self._synced = newest

    def take_up(self, name: str, bundle: Bundle, actor: str, in_folder: bool, asked: bool = True) -> None:
        """An adapted version of a live model is only proposed, unless it was checked and allowed to go live."""
        self._bundles.keep(bundle, upload=bundle.version not in self.log(name).added)
        with self._changing:
            log, made = self.log(name), bundle.manifest.adaptation
            is_known, has_changed = bundle.version in log.added, in_folder and log.last_in_folder != bundle.version
            # Replicas' folders may lag, so there a known version is news only when an admin asks for a reload.
            may_lag = is_known and self._database.is_shared and not asked
            if may_lag or (log.live and is_known and not has_changed):  # so a rollback stays in force
                self.sync(retry=True)
            elif log.live and made and not log.was_served(bundle.version):
                self._change(log, actor, "propose", bundle.version, in_folder=in_folder)
                if made.may_go_live and self._is_left_to_adapt(log := self.log(name), made.parent):
                    self._change(log, actor, "activate", bundle.version)
            else:
                self._change(log, actor, "load", bundle.version, in_folder=in_folder)

    def _is_left_to_adapt(self, log: ModelLog, parent: str) -> bool:
        """Not after an admin has rolled back or set thresholds, which a new version would undo."""
        live = log.live
        if live is None or live.action == "rollback" or live.version != parent:
            return False
        return live.thresholds == self._bundles.manifest(parent).thresholds

    def activate(self, name: str, version: str, actor: str) -> None:
        with self._changing:
            log, made = self._served_log(name), self.known_bundle(name, version).manifest.adaptation
            if made and made.finding == "worse" and not log.was_served(version):
                raise ConflictError(f"Version {version} is worse than the one it was adapted from. {made.because}")
            self._change(log, actor, "activate", version)

    def roll_back(self, name: str, actor: str) -> None:
        with self._changing:
            log = self._served_log(name)
            self._change(log, actor, "rollback", log.previous_version())

    def set_thresholds(self, name: str, thresholds: Thresholds, version: str | None, actor: str) -> None:
        with self._changing:
            log = self._served_log(name)
            if version not in (None, live := log.served[0].version):
                raise ConflictError(f"These thresholds are for version {version}, but {live} is live now.")
            self._change(log, actor, "thresholds", live, thresholds)

    def retire(self, name: str, actor: str) -> None:
        with self._changing:
            log = self._served_log(name)
            if (self._settings.models / name).exists():
                raise ConflictError(f"Remove '{name}' from the models folder first, or it would be taken up again.")
            self._change(log, actor, "retire", log.served[0].version)

    def _served_log(self, name: str) -> ModelLog:
        if not (log := self.log(name)).live:
            self.sync()
            self.live(name)
        return log

    def _change(
        self,
        log: ModelLog,
        actor: str,
        action: str,
        version: str,
        thresholds: Thresholds | None = None,
        in_folder: bool = False,
    ) -> None:
        inspector = self._load(log.name, version)
        thresholds = thresholds or log.last_thresholds(version) or inspector.manifest.thresholds
        with self._database.write() as connection:
            log.append(connection, actor, action, version, thresholds, in_folder)
        change = {"model": log.name, "version": version, "actor": actor, "action": action}
        logger.info("model changed", extra=change | {f"{name}_threshold": value for name, value in thresholds})
        self.sync(ready=inspector)

    def _follow(self, name: str, ready: Inspector | None) -> None:
        if live := self.log(name).live:
            self._live[name] = LiveModel(self._load(name, live.version, ready), live.thresholds)
        else:
            self._live.pop(name, None)

    def _load(self, name: str, version: str, ready: Inspector | None = None) -> Inspector:
        """A trial run proves that the graphs fit the manifest, and warms them."""
        live, wanted = self._live.get(name), ModelReference(name=name, version=version)
        for loaded in (ready, live.inspector if live else None):
            if loaded and loaded.judge.model == wanted:
                return loaded
        settings = self._settings
        inspector = Inspector(self.bundle(version), name=name, threads=settings.threads, provider=settings.provider)
        try:
            _ = inspector.inspect(np.full((64, 64), 128, np.uint8)).result
        except Exception as error:  # ONNX Runtime's error types have no common base
            cause = error if isinstance(error, FlawlensError) else f"its graphs do not fit {MANIFEST} ({error})"
            raise BundleError(f"{settings.models / name} failed its trial run: {cause}") from error
        return inspector
