"""Medians, spreads and ratios, and the tables that show them."""

import statistics
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from .runtimes import DEFAULT_PEERS

Json = dict[str, Any]

RATIOS = {
    "throughput": ("turns_per_second", max),
    "cpu": ("worker_cpu_ms_per_turn", min),
    "bytes": ("history_bytes_per_turn", min),
}
PAIRS = {
    "three_delegations_over_one": ("three_agents", "one_agent"),
    "direct_over_planner": ("one_agent_direct", "one_agent"),
    "agent_over_python_topic": ("one_agent", "python_topic"),
    "agent_over_prompt_topic": ("agent_without_tools", "prompt_topic"),
}


def summary(repeats: list[Json]) -> Json:
    figures = {name: [each[name] for each in repeats] for name in repeats[0]}
    return {
        "median": {name: statistics.median(values) for name, values in figures.items()},
        "spread": {name: [min(values), max(values)] for name, values in figures.items()},
        "repeats": repeats,
    }


def compared(measured: dict[str, list[Json]]) -> Json:
    """Each ratio is Retinue's median over that of the default peer that is best at it, or None without both."""
    runtimes = {name: summary(repeats) for name, repeats in measured.items()}
    ratios, against = dict.fromkeys(f"{ratio}_ratio" for ratio in RATIOS), dict[str, str]()
    for ratio, (figure, best) in RATIOS.items():
        peers = [(runtimes[name]["median"][figure], name) for name in DEFAULT_PEERS if name in runtimes]
        if peers and "retinue" in runtimes:
            theirs, against[ratio] = best(peers)
            ratios[f"{ratio}_ratio"] = runtimes["retinue"]["median"][figure] / theirs
    floor = {"floor": runtimes.pop("floor")} if "floor" in runtimes else {}
    return ratios | {"best_peer": against, "runtimes": runtimes} | floor


def paired(measured: dict[str, list[Json]]) -> Json:
    cases = {name: summary(repeats) for name, repeats in measured.items()}
    pairs: Json = {}
    for pair, names in PAIRS.items():
        this, other = (cases[name]["median"] for name in names)
        extra = {f"extra_{name}": this[name] - other[name] for name in ("seconds", "model_calls", "history_bytes")}
        pairs[pair] = {"time_ratio": this["seconds"] / other["seconds"], **extra}
    return pairs | {"cases": cases}


def show(results: Json) -> None:
    console = Console(width=120, markup=False, highlight=False)
    for name in ("recorded", "delegated"):
        if part := results.get(name):
            title = f"{name}: {part['conversations']} conversations, {part['turns']} turns"
            columns = ("Turns/s", "Worker ms/turn", "Server", "Model", "Driver", "KB/conversation", "KB/turn")
            table = Table("", *columns, title=title, box=box.SIMPLE_HEAD)
            for runtime, each in (part["runtimes"] | ({"floor": part["floor"]} if "floor" in part else {})).items():
                median = each["median"]
                table.add_row(
                    runtime,
                    *(_with_spread(each, figure, 1) for figure in ("turns_per_second", "worker_cpu_ms_per_turn")),
                    *(f"{median[f'{process}_cpu_ms_per_turn']:.1f}" for process in ("server", "model", "driver")),
                    *(f"{median[f'history_bytes_per_{unit}'] / 1000:.1f}" for unit in ("conversation", "turn")),
                )
            console.print(table)
            for ratio, peer in part["best_peer"].items():
                console.print(f"  {name}.{ratio}_ratio = {part[f'{ratio}_ratio']:.3f}, against {peer}")
            for each in part.get("left_out", ()):
                console.print(f"  Line {each['line']} was left out: {each['why']}")
            console.print()
    if part := results.get("latency"):
        title = f"latency: a {part['model_seconds']} s model"
        table = Table("", "Seconds", "Model calls", "History KB", title=title, box=box.SIMPLE_HEAD)
        for case, each in part["cases"].items():
            calls, size = each["median"]["model_calls"], each["median"]["history_bytes"]
            table.add_row(case, _with_spread(each, "seconds", 2), f"{calls:g}", f"{size / 1000:.1f}")
        console.print(table)
        for pair in PAIRS:
            console.print(f"  {pair}: " + ", ".join(f"{name} {value:.4g}" for name, value in part[pair].items()))


def _with_spread(summarised: Json, figure: str, places: int) -> str:
    median, (low, high) = summarised["median"][figure], summarised["spread"][figure]
    return f"{median:.{places}f} ({low:.{places}f}-{high:.{places}f})"
