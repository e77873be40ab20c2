"""Tells that a file has changed, without reading it."""

import os
from pathlib import Path


def stamp_of(path: str | Path) -> str:
    """What changes when the file does, or "" if it is gone. The change time catches a copy that keeps its date."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
