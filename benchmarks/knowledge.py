"""Measure indexing and search on a seeded corpus: python benchmarks/knowledge.py [PAGES ...]

A page is about 350 words, a file is ten pages, and the five formats have equal shares. The vocabulary is
small, so most words of a query occur in thousands of passages, which is the slow case for keyword search.
Needs the `dev` extra, to write Word files.
"""

import argparse
import json
import os
import platform
import random
import statistics
import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

import docx
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from retinue.activities.embeddings import MODEL, embed
from retinue.activities.knowledge import Index

PAGES_PER_FILE = 10
FORMATS = (".md", ".txt", ".html", ".pdf", ".docx")
PEOPLE = "manager customer auditor supplier engineer driver nurse clerk trainee director lawyer tenant"
VERBS = "approve inspect replace cancel renew archive return repair order sign measure clean label ship review"
THINGS = (
    "invoice contract laptop badge vehicle permit refund parcel password printer budget licence pump valve "
    "battery ticket report uniform ladder sample receipt server camera freezer schedule payment key lease"
)
PLACES = "warehouse office clinic harbour factory garage kitchen library airport workshop laboratory store"
EVENTS = "audit delivery holiday outage meeting inspection storm launch merger election repair shift"
SENTENCES = (
    "The {person} must {verb} each {thing} at the {place} within {number} days of the {event}.",
    "Before the {event}, ask a {person} to {verb} the {thing} and to note it in form {number}.",
    "No {thing} may leave the {place} until a {person} has had time to {verb} it.",
    "If the {event} takes more than {number} hours, the {place} will {verb} the {thing} at no cost.",
)
QUESTION = "When does a {person} have to {verb} the {thing} at the {place}?"

Page = tuple[str, list[str]]


def fill(template: str, rng: random.Random) -> str:
    words = {"person": PEOPLE, "verb": VERBS, "thing": THINGS, "place": PLACES, "event": EVENTS}
    return template.format(number=rng.randint(2, 99), **{k: rng.choice(v.split()) for k, v in words.items()})


def make_page(number: int, rng: random.Random) -> Page:
    paragraphs = [" ".join(fill(rng.choice(SENTENCES), rng) for _ in range(5)) for _ in range(4)]
    paragraphs[-1] += f" Report a fault as ERR-{10_000 + number}."
    return fill("Rules for the {thing} at the {place}", rng), paragraphs


def write_pdf(path: Path, pages: list[list[str]], password: str | None = None) -> None:
    """Write each page's paragraphs as wrapped lines of ASCII text."""
    writer = PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    resources = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    for key in ("/F1", "/Font"):
        resources = DictionaryObject({NameObject(key): resources})
    for paragraphs in pages:
        lines = "".join(f"({line}) Tj T* " for text in paragraphs for line in textwrap.wrap(text, 95))
        content = StreamObject()
        content.set_data(f"BT /F1 10 Tf 14 TL 50 790 Td {lines}ET".encode("ascii"))
        page = writer.add_blank_page(595, 842)
        page[NameObject("/Resources")] = resources
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(path)


def write_file(path: Path, pages: list[Page]) -> None:
    if path.suffix == ".pdf":
        write_pdf(path, [[heading, *paragraphs] for heading, paragraphs in pages])
    elif path.suffix == ".docx":
        document = docx.Document()
        for heading, paragraphs in pages:
            document.add_heading(heading)
            for paragraph in paragraphs:
                document.add_paragraph(paragraph)
        document.save(str(path))
    else:
        title, body = {".md": ("# {}", "{}"), ".txt": ("{}", "{}"), ".html": ("<h1>{}</h1>", "<p>{}</p>")}[path.suffix]
        blocks = [block for head, texts in pages for block in (title.format(head), *map(body.format, texts))]
        path.write_text("\n\n".join(blocks), encoding="utf-8")


def timed(action: Callable[[], object]) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    return {"wall_s": round(time.perf_counter() - wall, 4), "cpu_s": round(time.process_time() - cpu, 4)}


def latency(search: Callable[[str], object], queries: list[str]) -> dict[str, float]:
    runs = [timed(lambda query=query: search(query)) for query in queries]
    figures: dict[str, float] = {}
    for clock in ("wall", "cpu"):
        cuts = statistics.quantiles([run[f"{clock}_s"] * 1000 for run in runs], n=20)
        figures |= {f"{clock}_median_ms": round(cuts[9], 1), f"{clock}_p95_ms": round(cuts[18], 1)}
    return figures


def measure(pages: int, root: Path, queries: int = 200) -> dict[str, object]:
    rng = random.Random(pages)
    folder, cache = root / "documents", root / "cache"
    folder.mkdir()
    files = [folder / f"{n}{FORMATS[n % len(FORMATS)]}" for n in range(pages // PAGES_PER_FILE)]
    for n, path in enumerate(files):
        write_file(path, [make_page(n * PAGES_PER_FILE + page, rng) for page in range(PAGES_PER_FILE)])
    embed(["Loading the model is not part of any figure."])

    index = Index(folder, cache)

    def refresh(added: int, changed: int) -> None:
        done = index.refresh()
        if (done.added, done.changed, done.skipped) != (added, changed, {}):
            raise SystemExit(f"Expected {added} added and {changed} changed, but got {done}.")

    result: dict[str, object] = {"pages": len(files) * PAGES_PER_FILE, "files": len(files)}
    result["first_index"] = timed(lambda: refresh(len(files), 0))
    result["no_change"] = timed(lambda: refresh(0, 0))
    write_file(files[0], [make_page(page, rng) for page in range(PAGES_PER_FILE)])
    result["one_file_rewritten"] = timed(lambda: refresh(0, 1))
    index = Index(folder, cache)
    result["first_search_after_reopening"] = timed(lambda: index.search(fill(QUESTION, rng)))
    result["search_question"] = latency(index.search, [fill(QUESTION, rng) for _ in range(queries)])

    found: list[bool] = []

    def look_up(code: str) -> None:
        found.append(any(code in passage.text for passage in index.search(f"What is {code}?")[:1]))

    codes = [f"ERR-{10_000 + rng.randrange(len(files) * PAGES_PER_FILE)}" for _ in range(queries)]
    result["search_code"] = latency(look_up, codes) | {"right_passage_first": statistics.mean(found)}
    result["index_mb"] = round(sum(path.stat().st_size for path in cache.rglob("*")) / 1e6, 1)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=int, default=[1_000, 10_000])
    results: list[dict[str, object]] = []
    for pages in parser.parse_args().pages:
        with tempfile.TemporaryDirectory() as root:
            results.append(measure(max(pages, PAGES_PER_FILE), Path(root)))
    machine = {"platform": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
    print(json.dumps({"model": MODEL, "machine": machine, "results": results}, indent=2))


if __name__ == "__main__":
    main()
