"""A folder of documents, indexed in SQLite and searched by keywords and embeddings together."""

import hashlib
import json
import math
import os
import re
import sqlite3
import threading
import time
import unicodedata
import uuid
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from ..core.errors import RetinueError
from .documents import Passage, find_documents, read_passages
from .embeddings import DIMENSIONS, MODEL, embed
from .stamps import stamp_of

__all__ = ["Index", "Passage", "Refreshed"]

# Raise this when the schema or the cutting of passages changes.
_FORMAT = 1
_SCHEMA = """
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS files (source TEXT PRIMARY KEY, stamp TEXT, digest BLOB, cause TEXT);
CREATE TABLE IF NOT EXISTS vectors (digest BLOB PRIMARY KEY, vector BLOB);
CREATE TABLE IF NOT EXISTS passages (
    id INTEGER PRIMARY KEY, source TEXT, location TEXT, text TEXT, digest BLOB
);
CREATE INDEX IF NOT EXISTS passages_by_source ON passages (source);
CREATE INDEX IF NOT EXISTS passages_by_digest ON passages (digest);
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (text, tokenize = 'porter unicode61 remove_diacritics 2');
COMMIT;
"""

_RECHECK_SECONDS = 3.0
_PATIENCE_SECONDS = 2.0
_BATCH = 16
_CANDIDATES = 40
_MAX_TERMS = 32

# Relevance is the cosine, plus this weight times the share of the query's words that the passage holds.
# Each 0.03 off the bar answers about 8% more of the questions in scope, and 4% more of unrelated ones.
_KEYWORD_WEIGHT = 0.2
_RELEVANT = 0.33
_BM25_WEIGHT = 0.05
_WORD = re.compile(r"[^\W_]+")
_ERROR = "(?:error|err|code|status|fault) "
# Letters joined to two or more digits (ERR-4417, 0x80070005), or a number that is called a code.
_CODE = re.compile(
    rf"\b(?:{_ERROR}|\d*[^\W\d_]+(?:[-_‐–][^\W\d_]+){{0,3}}[-_‐–]?)"
    r"\d{2}[^\W_]*(?:[-_.]\d+)*",
    re.IGNORECASE,
)
_FILLER = re.compile(
    "a|about|am|an|and|any|are|as|at|be|by|can|could|d|did|do|does|for|from|get|had|has|have|how|i|if|in|is|"
    "it|ll|m|many|me|mean|much|my|need|of|on|or|our|please|s|should|so|t|tell|that|the|there|this|to|us|ve|"
    "want|was|we|were|what|when|where|which|who|why|will|with|would|you|your"
)


@dataclass(frozen=True)
class Refreshed:
    """What a refresh did, in files. `skipped` gives the cause for each source that is not in the index."""

    added: int
    changed: int
    removed: int
    unchanged: int
    skipped: dict[str, str]


class Index:
    """One folder's documents. Threads may share an index; processes and folders may share `cache`."""

    def __init__(self, folder: Path, cache: Path) -> None:
        self._folder = folder.absolute()
        name = _digest(repr((_FORMAT, MODEL, str(self._folder))).encode()).hex()
        self._path = cache.absolute() / f"knowledge-{name}" / "index.sqlite"
        self._checked = -math.inf
        self._loading = threading.Lock()
        self._loaded: tuple[str | None, list[int], NDArray[np.float32]] | None = None

    def refresh(self, progress: Callable[[int, int], None] | None = None) -> Refreshed:
        """Bring the index up to date, calling `progress(done, total)` over the files that must be read.

        Waits for any other refresh. Raises `RetinueError` if the folder, cache or model cannot be used.
        """
        return self._refresh(progress or (lambda done, total: None), wait=-1)

    def search(self, query: str, limit: int = 4) -> list[Passage]:
        """Return the relevant passages, best first, and never one whose file has since changed or gone.

        New text is found within three seconds, plus the time that the search spends indexing it.
        """
        query = _normal(query.encode(errors="replace").decode())
        if limit < 1 or not _WORD.search(query):
            return []
        if time.monotonic() - self._checked > _RECHECK_SECONDS or not self._path.exists():
            self._catch_up()
        passages, stale = self._search(query, limit)
        if stale:
            self._catch_up()
            passages, _ = self._search(query, limit)
        return passages

    def _catch_up(self) -> None:
        with self._open() as db:
            whole = self._checked > -math.inf or _state(db, "whole")
        # Half of a first index would give wrong answers. Later refreshes by others need not stop a search.
        with suppress(Timeout):
            self._refresh(lambda done, total: None, wait=_PATIENCE_SECONDS if whole else -1)
        self._checked = time.monotonic()

    @contextmanager
    def _open(self) -> Generator[sqlite3.Connection]:
        try:
            # The index holds the text of documents that may need a permission.
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=30)) as db:
                if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                    with FileLock(self._path.with_name("create.lock")):
                        db.executescript(_SCHEMA)
                db.execute("PRAGMA synchronous = NORMAL")
                yield db
        except Timeout:
            raise
        except (sqlite3.Error, OSError) as error:
            raise RetinueError(
                f"Cannot use the index of {self._folder}: {error}. Check that {self._path.parent} is "
                "writable and has room, or delete it to have the index rebuilt."
            ) from error

    def _refresh(self, progress: Callable[[int, int], None], wait: float) -> Refreshed:
        with self._open() as db, FileLock(self._path.with_name("refresh.lock"), timeout=wait):
            found, skipped = find_documents(self._folder)
            stamps = dict(db.execute("SELECT source, stamp FROM files"))
            before = dict(db.execute("SELECT source, digest FROM files WHERE cause IS NULL"))
            with db:
                for source in stamps.keys() - found.keys():
                    _forget(db, source)
            due = sorted(source for source, path in found.items() if stamp_of(path) != stamps.get(source))
            for done, source in enumerate(due):
                progress(done, len(due))
                if cause := _update(db, source, found[source]):
                    skipped[source] = cause
            progress(len(due), len(due))
            if (version := _state(db, "version") or "empty") != _state(db, "whole"):
                with db:
                    unused = "SELECT digest FROM vectors EXCEPT SELECT digest FROM passages"
                    db.execute(f"DELETE FROM vectors WHERE digest IN ({unused})")
                    db.execute("REPLACE INTO state VALUES ('whole', ?)", [version])
            skipped.update(db.execute("SELECT source, cause FROM files WHERE cause IS NOT NULL"))
            after = dict(db.execute("SELECT source, digest FROM files WHERE cause IS NULL"))
        self._checked = time.monotonic()
        kept, same = len(before.keys() & after.keys()), len(before.items() & after.items())
        return Refreshed(len(after) - kept, kept - same, len(before) - kept, same, dict(sorted(skipped.items())))

    def _search(self, query: str, limit: int) -> tuple[list[Passage], bool]:
        """Return the best passages that are current, and whether any was passed over as out of date."""
        vector = embed([query])[0]
        passages: dict[str, Passage] = {}
        stale = False
        sql = "SELECT source, location, text, stamp FROM passages JOIN files USING (source) WHERE id = ?"
        with self._open() as db:
            db.execute("BEGIN")  # One snapshot, whatever a refresh commits meanwhile.
            ids, matrix = self._vectors(db)
            # Not `@`: BLAS would start threads that spin on every core.
            cosines = np.einsum("ij,j->i", matrix, vector)
            for row in _rank(db, query, ids, cosines, max(limit, _CANDIDATES)):
                source, location, text, stamp = db.execute(sql, [row]).fetchone()
                if stamp_of(self._folder / source) != stamp:
                    stale = True
                else:
                    passages.setdefault(text, Passage(source, location, text))
                if len(passages) == limit:
                    break
        return list(passages.values()), stale

    def _vectors(self, db: sqlite3.Connection) -> tuple[list[int], NDArray[np.float32]]:
        version = _state(db, "version")
        with self._loading:
            if self._loaded is None or self._loaded[0] != version:
                ids: list[int] = []
                data = bytearray()
                for row, vector in db.execute(
                    "SELECT id, vector FROM passages CROSS JOIN vectors USING (digest) ORDER BY id"
                ):
                    ids.append(row)
                    data += vector
                self._loaded = version, ids, np.frombuffer(data, np.float32).reshape(-1, DIMENSIONS)
            return self._loaded[1:]


def _update(db: sqlite3.Connection, source: str, path: str) -> str | None:
    """Index one file in one transaction. Return the cause of a fault that may pass, and so is not stored."""
    stamp = stamp_of(path)  # Taken first, so that a write during the read shows next time.
    try:
        # A long refresh gets here minutes after it judged the links.
        if os.path.realpath(path) != path:
            return "became a link while the folder was being read"
        data = Path(path).read_bytes()
    except OSError as error:
        with db:
            _forget(db, source)
        return f"cannot be read: {error.strerror}"
    digest = _digest(data)
    with db:
        touch = "UPDATE files SET stamp = ? WHERE source = ? AND digest = ?"
        if db.execute(touch, [stamp, source, digest]).rowcount:
            return None
    try:
        passages, cause = read_passages(source, data), None
    except RetinueError as error:
        passages, cause = [], str(error)
    texts = [_normal(f"{headings}\n{passage.text}") for headings, passage in passages]
    digests = _store_vectors(db, texts)
    with db:
        _forget(db, source)
        _mark_changed(db)
        db.execute("INSERT INTO files VALUES (?, ?, ?, ?)", [source, stamp, digest, cause])
        for (_, passage), text, key in zip(passages, texts, digests, strict=True):
            db.execute(
                "INSERT INTO passages VALUES (NULL, ?, ?, ?, ?)",
                [source, passage.location, passage.text, key],
            )
            db.execute("INSERT INTO words (rowid, text) VALUES (last_insert_rowid(), ?)", [text])
    return None


def _store_vectors(db: sqlite3.Connection, texts: list[str]) -> list[bytes]:
    """Embed only texts not seen before, so that an edit, a move or a kill in a long file costs little."""
    digests = [_digest(text.encode()) for text in texts]
    missing = [
        (digest, text)
        for digest, text in dict(zip(digests, texts, strict=True)).items()
        if not db.execute("SELECT 1 FROM vectors WHERE digest = ?", [digest]).fetchone()
    ]
    # The model takes nearly all of the time, and uses one core for each calling thread.
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        for start in range(0, len(missing), _BATCH):
            batch = dict(missing[start : start + _BATCH])
            vectors = [rows.tobytes() for rows in pool.map(embed, ([text] for text in batch.values()))]
            with db:
                db.executemany("INSERT INTO vectors VALUES (?, ?)", zip(batch, vectors, strict=True))
    return digests


def _forget(db: sqlite3.Connection, source: str) -> None:
    if db.execute("DELETE FROM files WHERE source = ?", [source]).rowcount:
        db.execute("DELETE FROM words WHERE rowid IN (SELECT id FROM passages WHERE source = ?)", [source])
        db.execute("DELETE FROM passages WHERE source = ?", [source])
        _mark_changed(db)


def _mark_changed(db: sqlite3.Connection) -> None:
    db.execute("REPLACE INTO state VALUES ('version', ?)", [uuid.uuid4().hex])


def _rank(db: sqlite3.Connection, query: str, ids: list[int], cosines: NDArray[np.float32], count: int) -> list[int]:
    """Return the IDs of the relevant passages, best first. `ids` ascend, and `cosines` go with them."""
    # Only letters and digits reach FTS, always in quotes, so no query text is read as an operator.
    words = [word for word in _WORD.findall(query.lower()) if not _FILLER.fullmatch(word)]
    terms = [f'"{word}"' for word in dict.fromkeys(words)][:_MAX_TERMS]
    codes = _codes(query)[:_MAX_TERMS]
    exact = _best_matches(db, [f'"{code}"' for code in codes], count)
    bm25 = _best_matches(db, terms, count)
    nearest = np.argpartition(-cosines, count)[:count].tolist() if len(ids) > count else range(len(ids))
    candidates = sorted({*exact, *bm25, *(ids[place] for place in nearest)})
    coverage = _coverage(db, terms, candidates, len(ids))
    scores: dict[int, float] = {}
    for row, cosine in zip(candidates, cosines[np.searchsorted(ids, candidates)].tolist(), strict=True):
        relevance = cosine + _KEYWORD_WEIGHT * coverage[row]
        if row in exact:
            scores[row] = relevance + 2
        elif (relevance >= _RELEVANT or coverage[row] > 0.999) and not _about_another(db, row, codes):
            scores[row] = relevance + _BM25_WEIGHT * bm25.get(row, 0)
    return sorted(scores, key=lambda row: -scores[row])


def _best_matches(db: sqlite3.Connection, terms: list[str], count: int) -> dict[int, float]:
    """Return the passages with the best BM25 for any of the terms, each with its fraction of the best."""
    sql = "SELECT rowid, bm25(words) AS score FROM words WHERE words MATCH ? ORDER BY score LIMIT ?"
    rows: list[tuple[int, float]] = db.execute(sql, [" OR ".join(terms), count]).fetchall() if terms else []
    return {row: score / rows[0][1] for row, score in rows}


def _coverage(db: sqlite3.Connection, terms: list[str], candidates: list[int], total: int) -> dict[int, float]:
    """Return the share of the terms that each candidate holds. The rarer a term, the more it counts."""
    sql = """SELECT count(*), json_group_array(rowid) FILTER (WHERE rowid IN (SELECT value FROM json_each(?)))
             FROM words WHERE words MATCH ?"""
    held, whole = dict.fromkeys(candidates, 0.0), 0.0
    for term in terms:
        matches, rows = db.execute(sql, [json.dumps(candidates), term]).fetchone()
        weight = math.log(1 + (total + 1) / (matches + 1))
        whole += weight
        for row in json.loads(rows):
            held[row] += weight
    return {row: weight / (whole or 1) for row, weight in held.items()}


def _about_another(db: sqlite3.Connection, row: int, codes: list[str]) -> bool:
    """Say whether a passage has ERR-4418 where ERR-4417 was asked for. The model cannot tell them apart."""
    if not codes:
        return False
    (text,) = db.execute("SELECT text FROM words WHERE rowid = ?", [row]).fetchone()
    numbers = set(re.findall(r"\d+", text))
    if any(numbers.issuperset(re.findall(r"\d+", code)) for code in codes):
        return False
    return not set(map(_family, codes)).isdisjoint(map(_family, _codes(text)))


def _family(code: str) -> str:
    return re.sub(rf"^{_ERROR}|\d+", "#", code)


def _codes(text: str) -> list[str]:
    return [" ".join(_WORD.findall(code.lower())) for code in _CODE.findall(text)]


def _state(db: sqlite3.Connection, key: str) -> str | None:
    return db.execute("SELECT max(value) FROM state WHERE key = ?", [key]).fetchone()[0]


def _normal(text: str) -> str:
    """Undo ligatures, wide forms and soft hyphens, which keep a word from matching its plain spelling."""
    return unicodedata.normalize("NFKC", text).replace("\xad", "")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]
