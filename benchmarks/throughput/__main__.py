"""Runs Retinue beside its peers, prints the figures and writes them as JSON. A wrong run gives none."""

import argparse
import asyncio
import json
import logging
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from retinue.client import embedded
from retinue.core import RetinueError

from .delegated import CASES, delegated, empty, latency
from .recorded import recorded
from .report import Json, compared, paired, show
from .rig import warmed_up
from .runtimes import RUNTIMES, Retinue, Runtime, versions
from .workload import Failed, Workload

WORKLOADS = ("recorded", "delegated", "latency")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.throughput", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="The folder with conversations.jsonl, policy.md and tools.json, or its parent")
    add("--out", type=Path, help="The JSON file to write")
    add("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--repeats", type=int, default=3, help="Default: %(default)s")
    add("--conversations", type=int, default=48, help="The size of `recorded`, or 0 for all. Default: %(default)s")
    add("--sessions", type=int, default=96, help="The size of `delegated`. Default: %(default)s")
    add("--prefix", type=shlex.split, default=[], help="Goes before Retinue's worker: 'py-spy record -o out.svg --'")
    add("--python-options", type=shlex.split, default=[], help="For that worker's Python: '-m cProfile -o out.prof'")
    options = parser.parse_args()
    if min(options.repeats, options.sessions, options.conversations + 1) < 1:
        parser.error("--repeats and --sessions must be at least 1, and --conversations at least 0")
    if "recorded" in options.workloads and options.data is None:
        parser.error("`recorded` needs --data, which is DATA=<folder> for make")
    if options.out and (options.out.is_dir() or not os.access(options.out.parent, os.W_OK)):
        parser.error(f"cannot write {options.out}. Name a file in a folder that exists")
    return options


async def benchmark(options: argparse.Namespace) -> Json:
    started = time.monotonic()
    available = RUNTIMES | {"retinue": Retinue(options.prefix, options.python_options)}
    runtimes = {name: available[name] for name in options.runtimes}
    workloads: dict[str, Workload] = {}
    if "recorded" in options.workloads:
        workloads["recorded"] = recorded(options.data, options.conversations)
    if "delegated" in options.workloads:
        workloads["delegated"] = delegated(options.sessions)
    results = await _setting(runtimes) | {"options": json.loads(json.dumps(vars(options), default=str))}

    for name, workload in workloads.items():
        entrants = [each for each in runtimes if each != "floor" or name == "delegated"]
        measured: dict[str, list[Json]] = {each: [] for each in entrants}
        for repeat in range(options.repeats):
            # Each repeat starts with another runtime, so that none always has the same place.
            for at in range(len(entrants)):
                entrant = entrants[(at + repeat) % len(entrants)]
                print(f"{name}, {repeat + 1} of {options.repeats}: {entrant}", file=sys.stderr)
                work = empty(options.sessions) if entrant == "floor" else workload
                async with warmed_up(runtimes[entrant], work) as rig:
                    measured[entrant].append(await rig.measure(work.sessions, work.concurrency))
        turns = sum(len(each.turns) for each in workload.sessions)
        size = {"conversations": len(workload.sessions), "turns": turns, "concurrency": workload.concurrency}
        results[name] = size | workload.about | compared(measured)
        _save(options, results)  # A later failure must not lose this.

    if "latency" in options.workloads and "retinue" in runtimes:
        print("latency: retinue", file=sys.stderr)
        workload, cases = latency(options.repeats), defaultdict[str, list[Json]](list)
        async with warmed_up(runtimes["retinue"], workload) as rig:
            for case, session in zip(CASES * options.repeats, workload.sessions, strict=True):
                cases[case].append(await rig.measure([session], 1))
        results["latency"] = {"model_seconds": workload.model_seconds} | paired(cases)
    return results | {"total_seconds": time.monotonic() - started}


def _save(options: argparse.Namespace, results: Json) -> None:
    if options.out:
        options.out.write_text(json.dumps(results, indent=2) + "\n")


async def _setting(runtimes: dict[str, Runtime]) -> Json:
    server = subprocess.check_output([await embedded.temporal_binary(), "--version"], text=True).strip()
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return {
        "hardware": {
            "processor": processor,
            "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
            "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
            "system": platform.platform(),
            "load_at_start": os.getloadavg()[0],
        },
        "versions": {"python": platform.python_version(), "server": server}
        | {name: versions(runtime) for name, runtime in runtimes.items()},
        "server_settings": embedded.SETTINGS,
    }


def main() -> None:
    options = arguments()
    # These end the run as Ctrl-C does, which stops every process that it started.
    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The calls that a failed run abandons would bury its reason under their tracebacks.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    for name in [name for name in os.environ if name.startswith(("RETINUE_", "TEMPORAL_"))]:
        del os.environ[name]
    try:
        with tempfile.TemporaryDirectory(prefix="retinue-bench-") as os.environ["RETINUE_HOME"]:
            results = asyncio.run(benchmark(options))
    except (Failed, OSError, RetinueError) as error:
        sys.exit(f"The benchmark failed. {error}")
    except KeyboardInterrupt:
        sys.exit("The benchmark was stopped.")
    _save(options, results)
    show(results)


if __name__ == "__main__":
    main()
