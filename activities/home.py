"""Where Retinue keeps what belongs to this machine's user."""

import os
from pathlib import Path

import platformdirs


def home(*parts: str) -> Path:
    """A folder under `RETINUE_HOME`, made if need be. Only its owner can read it."""
    root = Path(os.environ.get("RETINUE_HOME") or platformdirs.user_data_path("retinue")).expanduser().resolve()
    folder = root
    for part in ("", *parts):
        folder /= part
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
