"""Reading and searching documents, with real files, the real embedding model and real processes."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import docx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retinue.activities import embeddings, knowledge
from retinue.activities.documents import read_passages
from retinue.activities.knowledge import Index, Passage, Refreshed
from retinue.core.errors import RetinueError

benchmark = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "knowledge.py"))
write_pdf = benchmark["write_pdf"]

LEAVE = "Employees get 25 days of paid vacation each year."
REFUND = "Refunds go back to the original card within five business days."
PARKING = "Visitors park in the north garage, next to the loading dock."
WIFI = "The guest wireless password is printed at the reception desk."


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


@pytest.fixture
def index(folder):
    return Index(folder, folder.parent / "cache")


@pytest.fixture
def embedded(monkeypatch):
    """Every text that reaches the model."""
    seen = []
    monkeypatch.setattr(knowledge, "embed", lambda texts: seen.extend(texts) or embeddings.embed(texts))
    return seen


@pytest.fixture(scope="module")
def handbook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handbook")
    (folder / "people").mkdir()
    (folder / "people" / "leave.md").write_text(f"# Handbook\n\n## Time off\n\n{LEAVE}\n")
    (folder / "WIFI.TXT").write_text(WIFI)
    (folder / "copy.txt").write_text(WIFI)
    (folder / "site.html").write_text(f"<h2>Getting here</h2><p>{PARKING}")
    (folder / "faults.md").write_text(
        "# Toner\n\nERR-4417 appears when the cartridge is empty.\n\n"
        "# Error codes\n\nError code ERR-4418 means that there is an error in the paper tray.\n\n"
        "# Fuser\n\nError 5021 or 5022 is shown when the unit overheats.\n"
    )
    write_pdf(folder / "terms.pdf", [["These terms are governed by Norwegian law."], [], [REFUND]])
    document = docx.Document()
    document.add_heading("Allowances")
    table = document.add_table(0, 2)
    for texts in [("City", "Hotel limit"), ("Tromsø", "1900 NOK")]:
        for cell, text in zip(table.add_row().cells, texts, strict=True):
            cell.text = text
    document.save(folder / "travel.docx")
    return Index(folder, tmp_path_factory.mktemp("cache"))


def read(name, content):
    data = content.encode() if isinstance(content, str) else content
    return [(passage.location, passage.text) for _, passage in read_passages(name, data)]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("How much holiday can staff take?", Passage("people/leave.md", "Time off", LEAVE)),
        ("when will I get my money back", Passage("terms.pdf", "page 3", REFUND)),
        ("Can I have a refund for order A-1001?", Passage("terms.pdf", "page 3", REFUND)),
        ("where can guests park their car", Passage("site.html", "Getting here", PARKING)),
        ("tromsø", Passage("travel.docx", "Allowances", "City | Hotel limit\nTromsø | 1900 NOK")),
    ],
)
def test_each_format_answers_with_its_citation(handbook, query, expected):
    assert handbook.search(query, limit=1) == [expected]


@pytest.mark.parametrize("query", ["ERR-4417", "What does error code err-4417 mean?", "ERR‑4417", "4417"])
def test_an_exact_code_beats_a_similar_passage(handbook, query):
    assert handbook.search(query)[0].location == "Toner"


@pytest.mark.parametrize(
    "query",
    [
        "Who won the world cup?",
        "recipe for banana bread",
        "what is the",
        "error code ERR-9999",
        "error 7777 unit overheats",
        "",
        " ?",
    ],
)
def test_nothing_relevant_gives_nothing(handbook, query):
    assert handbook.search(query) == []


def test_a_code_in_a_list_is_found(handbook):
    assert handbook.search("error 5022")[0].location == "Fuser"


def test_a_text_in_two_files_is_given_once(handbook):
    assert [passage.text for passage in handbook.search("wifi password")] == [WIFI]


@pytest.mark.parametrize("form", ['"{}', "NOT {}", "{} AND", "text:{}*", "NEAR({}", "{}'; --", "{}\0\ud800"])
def test_search_syntax_is_only_text(handbook, form):
    assert handbook.search(form.format("paid vacation"))[0].text == LEAVE


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(noise=st.text(max_size=8))
def test_no_characters_break_a_query(handbook, noise):
    assert handbook.search(f"ERR-4417 {noise}")[0].location == "Toner"


def test_markdown_is_read_as_written():
    text = "---\nid: 1\n---\nSet *up*\n===\n\nRun:\n\n```\n# not a heading\n```\n\n<!-- x -->\n\n## Empty\n"
    expected = [("Set up", "Run:\n\n```\n# not a heading\n```"), ("Empty", "Empty")]
    assert read("a.md", text) == read("a.md", text.replace("\n", "\r\n").encode("utf-8-sig")) == expected


def test_html_gives_only_what_a_reader_sees():
    page = (
        "<meta charset=windows-1252><title>T</title><nav>Home</nav><script>x()</script><!-- draft -->"
        "<table><tr><td><h1>Café</h1>Op<b>en</b> &amp;<br>warm<p hidden>No<ol><li>Pay<li>Sit</ol></table>"
    )
    assert read("a.html", page.encode("cp1252")) == [("Café", "Open & warm\n\n1. Pay\n2. Sit")]


def test_a_long_table_repeats_its_head_and_loses_no_row():
    rows = [f"| part {n} | {n} kg |" for n in range(100)]
    pieces = [text.split("\n") for _, text in read("a.md", "\n".join(["| Part | Weight |", "|-|-|", *rows]))]
    assert len(pieces) > 1
    assert {piece[0] for piece in pieces} == {"| Part | Weight |"}
    assert [row for piece in pieces for row in piece[2:]] == rows


@pytest.mark.parametrize("unit", [REFUND + " ", "Særskilt påkrevd godkjenning ", "0x3F;", "退款", "word\n"])
def test_long_text_fits_the_model_and_loses_nothing(unit):
    text = unit * (1500 // len(unit))
    passages = read_passages("a.md", f"# {'Long heading ' * 40}\n\n{text}".encode())
    assert "".join("".join(passage.text for _, passage in passages).split()) == "".join(text.split())
    headings, longest = max(passages, key=lambda pair: len(pair[1].text))
    assert len(embeddings.embed_tokens(f"{headings}\n{longest.text}")) < 256


def test_bad_files_are_skipped_with_their_cause(folder, index):
    write_pdf(folder / "restricted.pdf", [[REFUND]], password="")
    write_pdf(folder / "locked.pdf", [[LEAVE]], password="secret")
    write_pdf(folder / "scan.pdf", [[]])
    (folder / "cut.pdf").write_bytes((folder / "scan.pdf").read_bytes()[:60])
    (folder / "cut.docx").write_bytes(b"PK\3\4")
    (folder / "locked.docx").write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1")
    (folder / "wide.txt").write_text(LEAVE, encoding="utf-16")
    (folder / "sheet.xlsx").touch()
    (folder / "loop.md").symlink_to("loop.md")
    os.mkfifo(folder / "pipe.txt")
    causes = {
        "locked.pdf": "encrypted",
        "locked.docx": "encrypted",
        "cut.pdf": "damaged",
        "cut.docx": "damaged",
        "scan.pdf": "OCR",
        "wide.txt": "UTF-8",
        "sheet.xlsx": "format",
        "loop.md": "link",
        "pipe.txt": "regular",
    }
    first = index.refresh()
    assert first.added == 1
    assert first.skipped.keys() == causes.keys()
    assert all(word in first.skipped[source] for source, word in causes.items())
    assert index.refresh() == Refreshed(0, 0, 0, 1, first.skipped)
    (folder / "wide.txt").write_text(LEAVE)
    assert index.refresh().added == 1


def test_a_file_that_cannot_be_read_is_tried_again(folder, index):
    path = folder / "a.txt"
    path.write_text(LEAVE)
    gone = index.refresh(lambda done, total: path.unlink(missing_ok=True))
    assert gone.skipped == {"a.txt": "cannot be read: No such file or directory"}
    path.write_text(LEAVE)
    assert index.refresh() == Refreshed(1, 0, 0, 0, {})


def test_a_file_that_becomes_a_link_during_a_refresh_is_not_read(folder, index):
    (folder / "a.txt").write_text(LEAVE)
    (folder.parent / "other.txt").write_text(WIFI)

    def swap(done, total):
        (folder / "a.txt").unlink()
        (folder / "a.txt").symlink_to("../other.txt")

    done = index.refresh(swap)
    assert (done.added, list(done.skipped)) == (0, ["a.txt"])


def test_hidden_files_and_links_that_leave_are_not_read(folder, index, embedded):
    for path in [
        folder / ".git" / "a.md",
        folder / ".a.md",
        folder / "~$a.docx",
        folder.parent / "docs2" / "a.md",
    ]:
        path.parent.mkdir(exist_ok=True)
        path.write_text(WIFI)
    (folder / "..data").mkdir()
    (folder / "..data" / "mounted.md").write_text(LEAVE)
    links = {"out.md": "../docs2/a.md", "out": "../docs2", "git.md": ".git/a.md"}
    for name, target in {**links, "self": ".", "mounted.md": "..data/mounted.md"}.items():
        (folder / name).symlink_to(target)
    done = index.refresh()
    assert (done.added, done.skipped.keys()) == (1, links.keys())
    assert [text.strip() for text in embedded] == [LEAVE]


def test_only_what_changed_is_indexed_again(folder, index, embedded):
    (folder / "a.md").write_text(f"# A\n{LEAVE}\n# B\n{REFUND}")
    (folder / "b.txt").write_text(PARKING)
    (folder / "c.txt").write_text(WIFI)
    steps = []
    assert index.refresh(lambda *step: steps.append(step)) == Refreshed(3, 0, 0, 0, {})
    assert steps == [(0, 3), (1, 3), (2, 3), (3, 3)]
    embedded.clear()
    before = (folder / "a.md").stat()
    (folder / "a.md").write_text(f"# A\n{LEAVE.replace('25', '30')}\n# B\n{REFUND}")
    os.utime(folder / "a.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder / "b.txt").rename(folder / "moved.txt")
    (folder / "c.txt").touch()
    assert index.refresh() == Refreshed(added=1, changed=1, removed=1, unchanged=1, skipped={})
    assert embedded == ["A\n" + LEAVE.replace("25", "30")]


def test_search_notices_changes_by_itself(folder, index, monkeypatch):
    monkeypatch.setattr(knowledge, "_RECHECK_SECONDS", 3600)
    assert Index(folder, folder.parent / "cache").search("vacation") == []
    (folder / "a.txt").write_text(LEAVE)
    assert index.search("vacation")[0].text == LEAVE
    (folder / "a.txt").write_text("Vacation is now unlimited.")
    assert index.search("vacation")[0].text == "Vacation is now unlimited."
    (folder / "a.txt").unlink()
    assert index.search("vacation") == []
    (folder / "b.txt").write_text(LEAVE)
    assert index.search("vacation") == []
    monkeypatch.setattr(knowledge, "_RECHECK_SECONDS", 0)
    assert index.search("vacation")[0].source == "b.txt"


def test_search_goes_on_during_a_long_refresh_but_omits_deleted_files(folder, index, monkeypatch):
    monkeypatch.setattr(knowledge, "_PATIENCE_SECONDS", 0)
    (folder / "a.txt").write_text(LEAVE)
    (folder / "b.txt").write_text(REFUND)
    index.refresh()
    started, release = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(index.refresh, lambda *_: (started.set(), release.wait(30)))
        assert started.wait(30)
        (folder / "b.txt").unlink()
        found = index.search("vacation"), index.search("refunds")
        release.set()
    assert found == ([Passage("a.txt", "", LEAVE)], [])


def test_a_missing_folder_or_damaged_cache_is_a_clear_error(folder, index):
    (folder / "a.txt").write_text(LEAVE)
    index.refresh()
    folder.rename(folder.with_name("away"))
    with pytest.raises(RetinueError, match="Cannot read the knowledge folder"):
        index.search("vacation")
    folder.with_name("away").rename(folder)
    assert index.refresh().unchanged == 1
    [database] = folder.parent.rglob("*.sqlite")
    database.write_text("not a database")
    with pytest.raises(RetinueError, match="delete it"):
        index.search("vacation")
    shutil.rmtree(database.parent)
    assert index.search("vacation")[0].text == LEAVE


WORKER = """
import os, sys
from pathlib import Path
from retinue.activities import knowledge

embed, calls = knowledge.embed, []
def embed_until_killed(texts):
    calls.append(texts)
    if len(calls) > int(sys.argv[2]):
        os.kill(os.getpid(), 9)
    return embed(texts)
knowledge.embed = embed_until_killed
folder = Path(sys.argv[1])
print(knowledge.Index(folder, folder.parent / "cache").refresh(lambda *_: print(flush=True)).added)
"""


def test_a_kill_loses_no_finished_work(folder, index, embedded):
    (folder / "a.txt").write_text(LEAVE)
    (folder / "b.md").write_text("".join(f"# Rule {n}\nWear a helmet.\n" for n in range(20)))
    killed = subprocess.run([sys.executable, "-c", WORKER, folder, str(1 + knowledge._BATCH)])
    assert killed.returncode == -signal.SIGKILL
    assert index.refresh() == Refreshed(1, 0, 0, 1, {})
    assert len(embedded) == 20 - knowledge._BATCH


def test_threads_and_processes_share_one_index(folder, index, embedded):
    for n in range(20):
        (folder / f"{n}.txt").write_text(f"Fault ERR-{100 + n} needs a restart.")
    with subprocess.Popen([sys.executable, "-c", WORKER, folder, "1000"], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(index.search, [f"ERR-{100 + n}" for n in range(20)]))
        assert int(other.stdout.read()) == 20
    assert [[passage.source for passage in passages] for passages in found] == [[f"{n}.txt"] for n in range(20)]
    assert not any("restart" in text for text in embedded)


def test_the_benchmark_runs(tmp_path):
    result = benchmark["measure"](10, tmp_path, queries=3)
    assert result["search_code"]["right_passage_first"] == 1
