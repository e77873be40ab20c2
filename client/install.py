"""Installs one conda-forge package. Run as a script: `install.py SPEC PREFIX`."""

import asyncio
import sys
from pathlib import Path


async def main(spec: str, prefix: str) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)
    Path(prefix, "installed").touch()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
