"""Worker processes to watch, and the work that they are given."""

import contextlib
import json
import re
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from support import RETINUE, environment, until

from retinue.activities.keyfiles import write_key
from retinue.testing import call

SECRET = "pomegranate"
"""In every message, argument, result and reply."""

AGENTS = """
task_queue: {queue}
archive: {{enabled: false}}
model: {{name: "openai-chat:front", base_url: "{url}", price: {{input: 1000, output: 2000}}}}
agents:
  front:
    tools: [tools:look, tools:break_down]
    topics:
      polish: {{description: Polish text., prompt: "Polish it: {{{{ message }}}}"}}
      routine:
        description: Look, then word it.
        steps:
          - {{call: look, with: {{what: {secret}}}}}
          - {{prompt: Polish that, into: worded}}
    connected: {{teller: }}
  teller:
    task_queue: {queue}-teller
    model: {{name: "openai-chat:teller", base_url: "{url}"}}
    permissions: [pay, wipe]
    tools: [tools:pay, tools:wipe]
approvals:
  pay: {{by: [fay]}}
approvers:
  fay: {{key: fay.pub}}
"""

TOOLS = '''
import logging
from opentelemetry import trace
from retinue.core import tool

@tool(read_only=True)
def look(what: str) -> str:
    """Look."""
    return f"saw {what}"

@tool
def break_down(why: str) -> str:
    """Fail."""
    raise ConnectionError(why)

@tool(permission="pay")
def pay(to: str) -> str:
    """Pay."""
    logging.getLogger("bank").warning("Paying under span %016x", trace.get_current_span().get_span_context().span_id)
    return f"paid {to}"

@tool(permission="wipe")
def wipe() -> str:
    """Wipe."""
'''


def write_bank(folder, model):
    """A project whose teller has a queue of its own. Returns the front desk's queue."""
    queue = f"watched-{secrets.token_hex(4)}"
    (folder / "agents.yaml").write_text(AGENTS.format(queue=queue, url=model.url, secret=SECRET))
    (folder / "tools.py").write_text(TOOLS)
    write_key(folder / "fay", "fay")
    first = [call("polish"), call("routine"), call(f"invented_{SECRET}"), call("break_down", why=SECRET)]
    model.script("front", first, call("teller", task=SECRET), SECRET)
    model.script("front", SECRET, when="Polish")
    model.script("front", call("teller", task=f"Balance {SECRET}"), SECRET, when="Balance")
    model.script("teller", [call("pay", to=SECRET), call("wipe")], SECRET)
    model.script("teller", SECRET, when="Balance")
    return queue


@dataclass
class Worker:
    process: subprocess.Popen
    log: Path

    @property
    def lines(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    @property
    def url(self):
        return re.search(r"Metrics are at (http://\S+/metrics)", self.log.read_text())[1]

    def scrape(self):
        return Scrape(httpx.get(self.url, trust_env=False).text)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(40) == 0, self.log.read_text()


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [each for family in text_string_to_metric_families(text) for each in family.samples]

    def total(self, metric, /, **labels):
        return sum(s.value for s in self.samples if s.name == metric and labels.items() <= s.labels.items())


@contextlib.asynccontextmanager
async def worker(folder, *arguments, **variables):
    """`retinue worker`, once it is serving."""
    log = folder / f"{secrets.token_hex(4)}.log"
    out = log.with_suffix(".out")
    env = {name: value for name, value in environment().items() if not name.startswith("OTEL_")}
    env |= {"RETINUE_HOME": str(folder / "home"), **variables}
    with log.open("w") as errors, out.open("w") as output:
        process = subprocess.Popen([RETINUE, *arguments], cwd=folder, env=env, stdout=output, stderr=errors)
    try:
        await until(lambda: out.read_text() or process.poll() is not None, timeout=90)
        assert process.poll() is None, log.read_text()
        yield Worker(process, log)
    finally:
        process.kill()
        process.wait()
