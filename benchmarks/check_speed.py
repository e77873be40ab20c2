"""Times `retinue check` on 200 agents in layers, each agent connected to all of the next layer."""

import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from retinue.core import keys

PERMISSIONS = [f"p{n}" for n in range(12)]


def agents_file(layers: int, gated: float) -> str:
    """`gated` is the share of links that need a permission."""
    rng = random.Random(1)
    names = [["root"], *([f"a{layer}_{n}" for n in range(200 // layers)] for layer in range(layers))]
    lines = ["agents:"]
    for layer, below in zip(names, [*names[1:], []], strict=True):
        for name in layer:
            held = rng.sample(PERMISSIONS, 10)
            lines += [f"  {name}:", f"    description: Handles {name}.", f"    permissions: [{', '.join(held)}]"]
            lines += ["    budget: {depth: 30}"] * (name == "root")
            lines += ["    tools:", f"      - {{activity: write, description: Write, permission: {held[0]}}}"]
            lines += ["      - {activity: other, description: Other}", *["    connected:"] * bool(below)]
            for child in below:
                link = f" {{permission: {rng.choice(held)}}}" if rng.random() < gated else ""
                lines.append(f"      {child}:{link}")
    lines += ["approvals:", *(f"  {each}: {{by: [ann]}}" for each in PERMISSIONS[:8])]
    return "\n".join([*lines, f"approvers: {{ann: {{key: {keys.public_line(keys.PrivateKey.generate())}}}}}"])


def seconds(folder: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [Path(sys.executable).with_name("retinue"), "check"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for layers, gated in ((20, 0), (10, 0), (10, 0.2), (10, 1), (4, 0)):
            Path(folder, "agents.yaml").write_text(agents_file(layers, gated))
            median = sorted(seconds(folder) for _ in range(3))[1]
            print(f"{layers} layers, {gated:.0%} of links gated: {median:.2f} s of CPU")
