"""A folder or an object store, behind one interface."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from obstore.store import ObjectStore


def open_store(location: str | Path, folder: Path) -> "ObjectStore":
    """A relative path is taken from `folder`. An object store's credentials come from its usual variables."""
    from obstore.store import LocalStore, from_url

    if "://" in str(location):
        return from_url(str(location))
    path = folder / Path(location).expanduser()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return LocalStore(path)
