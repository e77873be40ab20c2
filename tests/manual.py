"""Reads the manual's code blocks, and follows them as a reader would."""

import doctest
import os
import re
import shlex
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt
from support import RETINUE, environment

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def commands(self):
        """Of a console block: each command, with the output that is shown for it."""
        return [part.partition("\n")[::2] for part in re.split(r"(?m)^\$ ", self.text)[1:]]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(*languages, page=None):
    return [
        Block(str(each.relative_to(ROOT)), token.map[0] + 1, token.info, token.content)
        for each in ([ROOT / page] if page else PAGES)
        for token in tokens(each)
        if token.type in ("fence", "code_block") and (not languages or token.info in languages)
    ]


class Reader:
    """Someone at a shell in `folder`, with the virtual environment active."""

    def __init__(self, folder):
        path = f"{Path(RETINUE).parent}{os.pathsep}{os.environ['PATH']}"
        self.folder, self.home = folder, folder / "home"
        self.env = environment(RETINUE_HOME=self.home, PATH=path, COLUMNS=120)

    def type(self, command):
        if command.startswith("cd "):
            self.folder /= command.removeprefix("cd ")
            return ""
        pipes = {"input": "", "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(["bash", "-c", command], cwd=self.folder, env=self.env, timeout=150, **pipes)
        assert done.returncode in (0, 3), f"$ {command}\n{done.stdout}"
        return done.stdout

    @contextmanager
    def leave_running(self, command):
        """A worker in another terminal."""
        options = {"cwd": self.folder, "env": self.env, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(shlex.split(command), **options) as worker:
            try:
                assert worker.stdout.readline().startswith("Serving")
                yield
            finally:
                worker.terminate()

    def follow(self, block):
        """Runs a console block, where `...` stands for any output, or makes the edit that a first comment names."""
        if block.language == "console":
            for command, shown in block.commands:
                printed = self.type(command)
                same = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
                assert same, f"{block}: $ {command}\n{printed}"
        elif match := re.fullmatch(r"# At the end of (\S+)\n(.*)", block.text, re.DOTALL):
            file = self.folder / match[1]
            file.write_text(f"{file.read_text()}\n\n{match[2]}")
        elif match := re.fullmatch(r'# In (\S+), below the line "(.+?)"\n(.*)', block.text, re.DOTALL):
            lines = (self.folder / match[1]).read_text().splitlines(keepends=True)
            [at] = [number for number, line in enumerate(lines, 1) if line.partition("#")[0].strip() == match[2]]
            (self.folder / match[1]).write_text("".join([*lines[:at], match[3], *lines[at:]]))
        else:
            raise AssertionError(f"{block} does not say where it goes.")
