"""Find the documents in a folder, and turn each into passages that fit the embedding model."""

import io
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from ..core.errors import RetinueError

if TYPE_CHECKING:
    from bs4 import Tag

# Sizes are in estimated tokens. A passage and its headings together stay inside the model's 256.
_MAX_TEXT = 190
_MAX_HEADINGS = 30
_STANDS_ALONE = 40
_TOKEN = re.compile(r"[A-Z]?[a-z]{1,4}|\S")
_BREAKS = (
    r"(?<=\n\n)",
    r"(?<=\n)(?=(?:[-*+•]|\d+[.)]) )",
    r"(?<=[^\d\s][.!?]\s)|(?<=。)",
    r"(?<=\n)",
    r"(?<=\s)",
    r"(?<=\S)",
)
_NOT_CONTENT = "title, script, style, template, noscript, nav, svg, [hidden], [role=navigation]"
_HTML_BLOCKS = re.compile(
    "address|article|aside|blockquote|caption|d[dlt]|details|div|fieldset|figcaption|figure|footer|form|"
    "h[1-6r]|header|li|main|[ou]l|p|pre|section|summary|table|t[dhr]"
)


@dataclass(frozen=True)
class Passage:
    """A piece of a document. `location` is "page 3", the nearest heading, or empty."""

    source: str
    location: str
    text: str


@dataclass(frozen=True)
class _Heading:
    level: int
    text: str


@dataclass(frozen=True)
class _Page:
    number: int


_Block = _Heading | _Page | str


def find_documents(folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return the path of each document by its source, and the cause for each file that is left out.

    Hidden files and Word's lock files are passed over in silence.
    """
    root = Path(os.path.realpath(folder))
    found: dict[str, str] = {}
    skipped: dict[str, str] = {}
    visited: set[str] = set()
    pending = deque([("", str(root))])
    while pending:
        prefix, directory = pending.popleft()
        if directory in visited:
            continue
        visited.add(directory)
        try:
            entries = list(os.scandir(directory))
        except OSError as error:
            if not prefix:
                raise RetinueError(
                    f"Cannot read the knowledge folder {folder}: {error.strerror}. Check its path and rights."
                ) from error
            skipped[prefix] = f"cannot be read: {error.strerror}"
            continue
        for entry in entries:
            if entry.name.startswith((".", "~$")):
                continue
            source = prefix + entry.name.encode(errors="backslashreplace").decode()
            path = os.path.realpath(entry) if entry.is_symlink() else entry.path
            if source != prefix + entry.name:
                skipped[source] = "has a name that is not UTF-8; rename it"
            elif entry.is_symlink() and (cause := _refuse_link(Path(path), root)):
                skipped[source] = cause
            elif entry.is_dir():
                # Links go last, so that a folder is known by its own name.
                (pending.append if entry.is_symlink() else pending.appendleft)((source + "/", path))
            elif not entry.is_file():
                skipped[source] = "is not a regular file"
            elif os.path.splitext(source)[1].lower() in _READERS:
                found[source] = path
            else:
                skipped[source] = f"is not in a known format; save it as one of {', '.join(_READERS)}"
    return found, skipped


def _refuse_link(target: Path, root: Path) -> str | None:
    if not target.is_relative_to(root):
        return "is a link that leads outside the folder; copy the file in"
    # Kubernetes mounts each file as a link into a folder whose name starts with two dots.
    if any(re.match(r"\.[^.]", part) for part in target.relative_to(root).parts):
        return "is a link to a hidden file"
    return None if os.path.exists(target) else "is a broken link"


def read_passages(source: str, data: bytes) -> list[tuple[str, Passage]]:
    """Return a file's passages, each after the headings above it, or raise `RetinueError` with the cause."""
    suffix = PurePosixPath(source).suffix.lower()
    try:
        blocks = list(_READERS[suffix](data))
    except RetinueError:
        raise
    except Exception as error:  # Parsers raise nearly anything on a damaged file.
        raise RetinueError(
            f"is damaged or not a {suffix} file ({type(error).__name__}: {error}); save it again"
        ) from error
    if passages := list(_passages(source, blocks)):
        return passages
    raise RetinueError("holds no text" + ("; if it is a scan, run OCR on it" if suffix == ".pdf" else ""))


def _passages(source: str, blocks: list[_Block]) -> Iterator[tuple[str, Passage]]:
    sections: list[tuple[list[_Heading], str, list[str]]] = [([], "", [])]
    for block in blocks:
        trail, _, paragraphs = sections[-1]
        if isinstance(block, _Page):
            sections.append(([], f"page {block.number}", []))
        elif isinstance(block, str):
            paragraphs += _split(block) if block.strip() else []
        elif block.text:
            above = [heading for heading in trail if heading.level < block.level]
            if above == trail and not paragraphs:
                sections.pop()  # The heading lives on in the trail of the one below it.
            sections.append(([*above, block], block.text, []))
    for trail, location, paragraphs in sections:
        context = " > ".join(heading.text for heading in trail)
        while _size(context) > _MAX_HEADINGS:
            context = context.partition(" ")[2]
        for text in _gather(paragraphs or (_split(location) if trail else [])):
            yield context, Passage(source, location, text)


def _gather(paragraphs: list[str]) -> list[str]:
    """Join a paragraph to the next if it is too short to stand alone, or introduces it."""
    texts: list[str] = []
    for paragraph in filter(None, map(str.strip, paragraphs)):
        leads_on = texts and (_size(texts[-1]) < _STANDS_ALONE or texts[-1].endswith(":"))
        if leads_on and _size(texts[-1]) + _size(paragraph) <= _MAX_TEXT:
            texts[-1] += "\n\n" + paragraph
        else:
            texts.append(paragraph)
    return texts


def _size(text: str) -> int:
    """Estimate tokens on the high side: one for four letters of a plain word, one for any other character."""
    return len(_TOKEN.findall(text))


def _split(text: str, breaks: tuple[str, ...] = _BREAKS) -> list[str]:
    """Cut a text into pieces that fit, at the most natural breaks that it has."""
    if _size(text) <= _MAX_TEXT:
        return [text]
    parts = (piece for part in re.split(breaks[0], text) for piece in _split(part, breaks[1:]))
    return _pack(parts, _MAX_TEXT)


def _pack(parts: Iterable[str], limit: int) -> list[str]:
    packs, used = [""], 0
    for part in parts:
        size = _size(part)
        if used and used + size > limit:
            packs.append("")
            used = 0
        packs[-1] += part
        used += size
    return packs


def _table(head: str, rows: list[str]) -> list[str]:
    """Cut a table between rows. Each piece repeats the head, without which its cells would mean nothing."""
    if _size(head) > _MAX_TEXT // 2:
        head, rows = "", [head, *rows]
    return [head + pack for pack in _pack(("\n" + row for row in rows), _MAX_TEXT - _size(head))]


def _decode(data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RetinueError(f"is not UTF-8 text (at byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise RetinueError("is not UTF-8 text (it holds null bytes); save it as UTF-8")
    return "\n".join(line.rstrip() for line in text.splitlines())


def _text(data: bytes) -> Iterable[_Block]:
    return _decode(data).split("\n\n")


def _markdown(data: bytes) -> Iterator[_Block]:
    """Keep blocks as they were written, so that links, lists and code reach the reader whole."""
    from markdown_it import MarkdownIt
    from markdown_it.tree import SyntaxTreeNode

    # Front matter would otherwise be read as a heading.
    text = re.sub(r"\A\s*---\n\w[\w-]*:.*?\n---$", "", _decode(data), flags=re.DOTALL | re.MULTILINE)
    lines = text.split("\n")
    for node in SyntaxTreeNode(MarkdownIt().enable("table").parse(text)).children:
        written = lines[slice(*node.map or (0, 0))]
        if node.type == "heading":
            words = (part.content or " " * (part.type == "softbreak") for part in node.walk() if not part.children)
            yield _Heading(int(node.tag[1]), "".join(words).strip())
        elif node.type == "html_block":
            yield from _html(node.content)
        elif node.type == "table":
            yield from _table("\n".join(written[:2]), written[2:])
        elif node.type != "hr":
            yield "\n".join(written)


def _html(markup: bytes | str) -> Iterator[_Block]:
    from bs4 import BeautifulSoup

    page = BeautifulSoup(markup, "lxml")
    for tag in page.select(_NOT_CONTENT):
        tag.extract()
    for tag in page.find_all(True):
        if tag.name == "br" or _HTML_BLOCKS.fullmatch(tag.name):
            tag.insert(0, "\n")
            tag.append("\n")
    return _html_blocks(page)


def _html_blocks(parent: "Tag") -> Iterator[_Block]:
    from bs4 import Tag

    run = ""
    for node in parent.children:
        if not isinstance(node, Tag) or not (_HTML_BLOCKS.fullmatch(node.name) or node.find(_HTML_BLOCKS)):
            run += node.get_text()
            continue
        yield _one_line(run)
        run = ""
        # A list or table that holds headings or tables is the page's layout, not its data.
        is_data = node.name in ("ul", "ol", "table") and not node.find(re.compile(r"^(h\d|table)$"))
        if re.fullmatch(r"h\d", node.name):
            yield _Heading(int(node.name[1]), _one_line(node.get_text()))
        elif node.name == "pre":
            yield "\n".join(node.get_text().splitlines())
        elif is_data and node.name == "table" and (rows := node.find_all("tr")):
            yield _one_line(node.caption.get_text()) if node.caption else ""
            lines = [" | ".join(_one_line(cell.get_text()) for cell in row(["th", "td"])) for row in rows]
            yield from _table(lines[0], lines[1:])
        elif is_data:
            items = filter(None, (_one_line(item.get_text()) for item in node.children))
            yield "\n".join(f"{n}. {i}" if node.name == "ol" else f"- {i}" for n, i in enumerate(items, 1))
        else:
            yield from _html_blocks(node)
    yield _one_line(run)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _word(data: bytes) -> Iterator[_Block]:
    import mammoth  # pyright: ignore[reportMissingTypeStubs]

    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise RetinueError("is encrypted or in Word's old format; save it as .docx without a password")
    converter: Any = mammoth
    result = converter.convert_to_html(
        io.BytesIO(data), style_map="p[style-name='Title'] => h1:fresh", convert_image=_no_image
    )
    return _html(result.value)


def _no_image(_image: object) -> list[object]:
    return []


def _pdf(data: bytes) -> Iterator[_Block]:
    from pypdf import PdfReader

    reader = PdfReader(io.BytesIO(data))
    # A file that only restricts printing or copying opens with the empty password.
    if reader.is_encrypted and not reader.decrypt(""):
        raise RetinueError("is encrypted; save a copy without a password")
    for number, page in enumerate(reader.pages, 1):
        yield _Page(number)
        lines = [_one_line(line) for line in page.extract_text().encode(errors="replace").decode().splitlines()]
        # A PDF has no paragraphs, but a sentence that ends well short of the margin closes one.
        short = 0.8 * max(map(len, lines), default=0)
        ends = ("\n\n" if len(line) < short and line.endswith((".", "!", "?")) else "\n" for line in lines)
        yield from "".join(map(str.__add__, lines, ends)).split("\n\n")


_READERS: dict[str, Callable[[bytes], Iterable[_Block]]] = {
    ".md": _markdown,
    ".markdown": _markdown,
    ".txt": _text,
    ".html": _html,
    ".htm": _html,
    ".pdf": _pdf,
    ".docx": _word,
}
