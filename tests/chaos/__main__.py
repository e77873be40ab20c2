"""`python -m chaos`: prints a run's counts as JSON, and exits with 1 if any promise was broken."""

import argparse
import asyncio
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from .run import run


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"seed": 1, "sessions": 300, "faults": 54, "limit": 900}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    folder = Path(tempfile.mkdtemp(prefix="retinue-chaos-"))
    os.environ["RETINUE_HOME"] = str(folder / "home")
    print(f"The ledger, logs and database are in {folder}. They are kept if the run fails.", file=sys.stderr)
    report = await run(folder, **options)
    print(json.dumps(report, indent=2))
    if report["breaches"]:
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
