"""The service's parts, wired together, and its background work."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from app.admission import Admission
from app.channels import configured_channels
from app.history import History
from app.intake import Intake
from app.keys import Keyring
from app.metrics import Metrics
from app.models_folder import ModelsFolder
from app.outbox import Outbox
from app.registry import Registry
from app.retention import Retention
from app.reviews import Reviews
from app.settings import Settings
from app.storage.database import DATABASE_FILE
from app.storage.stores import Stores
from app.trends import Trends
from flawlens.errors import FlawlensError

logger = logging.getLogger(__name__)

RETENTION_SECONDS = 600


class Services:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stores = stores = Stores.open(settings)
        self.database = database = stores.database
        self.keyring = Keyring(database)
        if database.is_shared and (settings.data / DATABASE_FILE).is_file() and not self.keyring.list():
            raise FlawlensError(f"{settings.data} holds an installation; first run: flawlens move {settings.data}")
        self.registry = Registry(settings, stores)
        self.models_folder = ModelsFolder(settings.models, self.registry)
        self.outbox = Outbox(database, configured_channels(settings))
        self.intake = Intake(database, stores.photos, self.registry, self.outbox, settings.audit_rate)
        self.reviews = Reviews(database, self.registry, self.outbox)
        self.history = History(database)
        self.trends = Trends(database, self.registry)
        self.retention = Retention(settings, database, stores.photos)
        self.metrics = Metrics(self.trends, self.outbox, self.retention)
        self.admission = Admission(settings.max_queue)
        # Everything that decodes a photo runs in one of these pools, which bounds memory. The extra worker
        # keeps the cores busy while another waits for the disk; inspectors' pictures do not queue behind a line.
        self.painters = ThreadPoolExecutor(2, "draw")
        self.workers = ThreadPoolExecutor(settings.workers + 1, "inspect")

        self.models_folder.scan()
        if settings.admin_key:
            self.keyring.set_first_key(settings.admin_key.get_secret_value())

    @contextmanager
    def running(self) -> Iterator[None]:
        stopping = threading.Event()
        chores = [
            threading.Thread(target=_repeat, args=(task, seconds, stopping), daemon=True)
            for task, seconds in (
                (self.models_folder.scan, self.settings.model_poll_seconds),
                (self.retention.sweep, RETENTION_SECONDS),
            )
        ]
        for chore in chores:
            chore.start()
        self.outbox.start()
        try:
            yield
        finally:
            stopping.set()
            self.workers.shutdown()
            self.painters.shutdown()
            self.outbox.stop()
            for chore in chores:
                chore.join()
            self.database.close()


def _repeat(task: Callable[[], None], seconds: float, stopping: threading.Event) -> None:
    while not stopping.is_set():
        try:
            task()
        except Exception:
            logger.exception("background task failed", extra={"task": task.__name__})
        stopping.wait(seconds)
