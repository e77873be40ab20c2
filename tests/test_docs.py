"""The manual, as far as it can be checked with no server. `test_docs_run.py` runs it."""

import re
import runpy
import shlex
import subprocess
from urllib.parse import unquote, urlsplit

import pytest
import typer
from manual import PAGES, ROOT, blocks, tokens
from ruamel.yaml import YAML

from retinue.cli.main import build
from retinue.testing.harness import TestProject

REFERENCE = runpy.run_path(str(ROOT / "docs/cli_reference.py"))
TUTORIAL = "docs/tutorial.md"
NOT_CODE = {"text", "mermaid", "csv", "toml", "json", "dockerfile"}

FOLLOWED = {TUTORIAL, "docs/check.md", "examples/expenses/README.md"}
"""Pages whose console blocks are really run. In other shell blocks, `retinue` and `make` lines are only parsed."""

NOT_RUN = {
    ("docs/a2a.md", "curl"): "It names a fixed port. test_a2a_server.py tests the server.",
    ("docs/audit.md", "jq"): "jq is not a dependency.",
    ("docs/check.md", "git worktree"): "It needs the reader's repository.",
    ("docs/deployment.md", "docker compose"): "It needs a Docker engine.",
    ("docs/deployment.md", "docker build"): "It needs a Docker engine.",
    ("docs/mcp.md", "npm install"): "It needs Node and a download.",
    ("docs/models.md", "llama-server"): "It needs a language model.",
    ("docs/monitoring.md", "curl"): "It names a fixed port. test_monitoring.py scrapes a worker.",
}
"""Shell blocks that use other programs, by their page and some of their text."""

NOT_COMMANDS = {"retinue encryption 1", "retinue key ", "retinue key ID"}
"""Labels in the format of encrypted payloads."""

ASSUMED_TOOLS = '''
from retinue.core import tool
from retinue.examples.helpdesk.tools import *

@tool
def place_order(product: str, count: int) -> str:
    """Order hardware."""
'''


def inline(page, *kinds):
    return [child for token in tokens(page) for child in token.children or [] if child.type in kinds]


def each_page(test):
    return pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))(test)


@pytest.fixture(scope="module")
def parse():
    """Parses arguments with the real commands, which do nothing."""
    root = typer.main.get_command(build())
    for command in (root, *(command for _, command in REFERENCE["commands"](root))):
        command.callback = None
    for option in root.params:
        option.callback = None
    return lambda arguments: root.main(arguments, "retinue", standalone_mode=False)


def simple_commands(script):
    """The words of each command in a script, less variables and redirections."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words, redirected = [], False
        for word in [*lexer, ";"]:
            if word in (";", "|", "&", "&&", "(", ")"):
                yield from [words] if words else []
                words = []
            elif not (redirected or word == ">" or (not words and re.match(r"\w+=", word))):
                words.append(word)
            redirected = word == ">"


def test_every_block_is_of_a_known_kind():
    assert not [str(each) for each in blocks() if each.language not in {"yaml", "python", "sh", "console", *NOT_CODE}]


@pytest.mark.parametrize("block", [each for each in blocks("yaml") if each.page != TUTORIAL], ids=str)
def test_yaml_loads_as_an_agents_file(block, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    agents = YAML(typ="safe").load(block.text).get("agents", {})
    for agent in agents.values():
        for source in agent.get("knowledge", {}).values():
            (tmp_path / source["folder"]).mkdir()
    (tmp_path / "tools.py").write_text(ASSUMED_TOOLS)
    (tmp_path / "agents.yaml").write_text(block.text + ("" if agents else "agents: {helpdesk: {}}"))
    assert TestProject(tmp_path / "agents.yaml").current().entries


@pytest.mark.parametrize("block", blocks("sh", "console"), ids=str)
def test_shell_commands_parse(block, parse):
    script = block.text if block.language == "sh" else "\n".join(command for command, _ in block.commands)
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    unchecked = set()
    for program, *arguments in simple_commands(script):
        if program in ("retinue", ".venv/bin/retinue"):
            parse(arguments)
        elif program == "make":
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, capture_output=True, check=True)
        elif program == "docker" and "retinue" in arguments:
            parse(arguments[arguments.index("retinue") + 1 :])
        elif program not in ("cd", "export") and [program, *arguments] != ["source", ".venv/bin/activate"]:
            unchecked.add(program)
    followed = block.language == "console" and block.page in FOLLOWED
    listed = any(page == block.page and text in script for page, text in NOT_RUN)
    assert not unchecked or followed or listed, f"Nothing checks {unchecked}. Run it, or give a reason in NOT_RUN."


def test_no_reason_outlives_its_block():
    for page, text in NOT_RUN:
        assert any(text in each.text for each in blocks("sh", "console", page=page)), (page, text)


@each_page
def test_commands_in_prose_exist(page, parse):
    for span in inline(page, "code_inline"):
        if span.content.startswith("retinue ") and span.content not in NOT_COMMANDS:
            try:
                parse(next(simple_commands(span.content))[1:])
            except Exception as error:
                # Prose names a command without all that it takes.
                incomplete = type(error).__name__ in ("MissingParameter", "NoArgsIsHelpError")
                assert incomplete or str(error) == "Missing command.", span.content


@each_page
def test_links_and_images_resolve(page):
    def anchors(file):
        found = tokens(file)
        titles = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
        return [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]

    broken = []
    for link in inline(page, "link_open", "image"):
        url = urlsplit(link.attrGet("href") or link.attrGet("src"))
        target = page.parent / unquote(url.path) if url.path else page
        if not url.scheme and not (target.exists() and (not url.fragment or url.fragment in anchors(target))):
            broken.append(url.geturl())
    assert not broken


@each_page
def test_the_tests_and_source_files_that_a_page_names_exist(page):
    text = page.read_text(encoding="utf-8")
    folders = "tests|benchmarks|core|workflows|activities|client|cli|testing|docker|examples"
    paths = re.findall(rf"(?<![\w/])(?:{folders})/[\w/.-]+\.(?:py|ya?ml)\b", text)
    missing = [path for path in paths if not (ROOT / path).exists()]
    files = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("examples/**/*.py")]
    known = {file.stem for file in files}
    known.update(re.findall(r"def (test_\w+)", text + "".join(file.read_text() for file in files)))
    assert not missing + [name for name in re.findall(r"\btest_\w+", text) if name not in known]


def test_the_cli_page_is_up_to_date():
    assert REFERENCE["PAGE"].read_text(encoding="utf-8") == REFERENCE["page"](), "Run `make docs`."


def test_the_cli_page_lists_every_variable():
    files = [
        ROOT / "worker.py",
        *(file for each in ("activities", "cli", "client") for file in ROOT.glob(f"{each}/*.py")),
    ]
    used = {name for file in files for name in re.findall(r"RETINUE_[A-Z_]+", file.read_text())}
    table = REFERENCE["PAGE"].read_text(encoding="utf-8").partition("## Variables")[2].partition(REFERENCE["MARK"])[0]
    assert set(re.findall(r"RETINUE_[A-Z_]+", table)) == used


@pytest.mark.parametrize("group", ["", "archive", "keys", "tokens"])
def test_help_cuts_off_no_summary(group, parse, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    parse([*group.split(), "--help"])
    listing = capsys.readouterr().out.partition("Commands:")[2]
    assert listing and "..." not in listing
