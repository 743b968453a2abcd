"""Commands that work on a server's storage. The server may be running, except for a move."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from app.cli import options
from app.cli.display import print_table

if TYPE_CHECKING:
    from collections import Counter

    from app.storage.stores import Stores

keys = typer.Typer(help="Make, list and revoke API keys.", no_args_is_help=True)

NewFolder = Annotated[Path, Option(help="A new folder.")]


def _check_has_database(folder: Path) -> None:
    from app.storage.database import DATABASE_FILE
    from flawlens.errors import FlawlensError

    if not (folder / DATABASE_FILE).is_file():
        raise FlawlensError(f"{folder} has no {DATABASE_FILE}; give --data the folder that the server uses")


def _open(data: Path | None) -> "Stores":
    from app.settings import load_settings
    from app.storage.stores import Stores

    settings = load_settings(data=data)
    if not settings.database_url:
        _check_has_database(settings.data)
    return Stores.open(settings)


@keys.command()
def create(
    name: Annotated[str, Argument(help="The person or line. The log shows this name.")],
    role: Annotated[Literal["line", "inspector", "admin"], Option()],
    data: options.ServerData = None,
) -> None:
    """Make a key and print it. It cannot be shown again."""
    from pydantic import ValidationError

    from app.keys import Keyring
    from app.schemas import KeyRequest

    try:
        KeyRequest(name=name, role=role)
    except ValidationError as error:
        raise typer.BadParameter("a name has up to 64 letters, digits, spaces and . @ - _") from error
    print(Keyring(_open(data).database).create(name, role).key)


@keys.command("list")
def list_keys(data: options.ServerData = None) -> None:
    """Names and roles."""
    from app.keys import Keyring

    rows = [
        (key.name, key.role, "revoked" if key.revoked_at else "active") for key in Keyring(_open(data).database).list()
    ]
    print_table(("Name", "Role", "State"), rows)


@keys.command()
def revoke(name: str, data: options.ServerData = None) -> None:
    """The key and its browser sessions stop working at once."""
    from app.keys import Keyring

    Keyring(_open(data).database).revoke(name)
    print(f"Revoked {name}.")


def export_reviews(
    model: Annotated[str, Argument(help="The served model's name.")],
    out: NewFolder,
    data: options.ServerData = None,
) -> None:
    """Write the reviewed parts as a folder that 'train' reads."""
    from app.exports import export_training_folder

    stores = _open(data)
    counts = export_training_folder(stores.database, stores.photos, model, out)
    print(f"Wrote {counts['good']} good and {counts['defective']} defective photos to {out}.")


def backup(out: NewFolder, data: options.ServerData = None) -> None:
    """Copy the database, photos and served bundles as they stood at one moment."""
    from app.storage.copying import back_up

    _report("Backed up", back_up(_open(data), out), f"To restore, serve with --data {out}")


def move(source: Annotated[Path, Argument(help="A stopped server's data folder, or a backup.")]) -> None:
    """Copy a SQLite installation, whole, to FLAWLENS_DATABASE_URL and FLAWLENS_STORE_URL."""
    from tempfile import TemporaryDirectory

    from app.settings import load_settings
    from app.storage import copying
    from app.storage.stores import Stores
    from flawlens.errors import FlawlensError

    _check_has_database(source)
    with TemporaryDirectory() as cache:
        settings = load_settings(data=cache)
        if not settings.database_url:
            raise FlawlensError("Set FLAWLENS_DATABASE_URL and FLAWLENS_STORE_URL to where it should go")
        _report("Moved", copying.move(source, Stores.open(settings)), f"Nothing was taken out of {source}.")


def _report(done: str, copied: "Counter[str]", advice: str) -> None:
    names = {
        "inspections": "parts",
        "photos": "photos",
        "log": "log entries",
        "versions": "model versions",
        "keys": "keys",
    }
    print(done, ", ".join(f"{copied[table]} {spoken}" for table, spoken in names.items()) + f". {advice}")
    if copied["missing"]:
        raise SystemExit(f"Error: {copied['missing']} photos were missing from storage. Their records were copied.")
