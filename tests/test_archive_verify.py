"""`archive verify` finds every change to a folder of records. No server is needed."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from typer.testing import CliRunner

from retinue.activities.archive import Records, index_path, record_path
from retinue.activities.archive_export import Chain
from retinue.activities.keyfiles import write_key
from retinue.cli.main import build
from retinue.client.archive_verify import verify
from retinue.core import keys, seals
from retinue.core.definitions import Archive
from retinue.core.seals import Run

WHEN = datetime(2027, 1, 1, tzinfo=UTC)


def records(folder, location="archive", key="seal"):
    return Records(Archive(location=location, key=key), folder, "localhost", "default")


async def fill(archive, *batches):
    chain = Chain(archive, archive.private(), "default")
    await chain.open()
    for batch in batches:
        bodies = [f"<{name}>".encode() for name in batch]
        runs = [
            Run(workflow_id=name, run_id=name, started=WHEN, closed=WHEN, size=len(body), sha256=seals.sha256(body))
            for name, body in zip(batch, bodies, strict=True)
        ]
        await chain.append(list(zip(runs, bodies, strict=True)))
    return chain.end.digest


@pytest.fixture
async def head(tmp_path):
    write_key(tmp_path / "seal", "seal")
    return await fill(records(tmp_path), "ab", "cd", "ef")


def record(folder, number):
    return folder / "archive" / record_path(number)


def rewrite(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def swap(first, second):
    held = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(held)


CHANGES = {
    "a changed run": (lambda at: rewrite(record(at, 2), b"<c>", b"<x>"), "changed copy of c"),
    "a removed run": (lambda at: rewrite(record(at, 2), b"<d>", b""), "changed copy of d"),
    "an added run": (lambda at: rewrite(record(at, 2), b"<d>", b"<d><x>"), "more than its seal lists"),
    "reordered runs": (lambda at: rewrite(record(at, 2), b"<c><d>", b"<d><c>"), "changed copy of c"),
    "a changed seal": (lambda at: rewrite(record(at, 2), b'"c"', b'"x"'), "Record 2 of the archive was changed"),
    "an emptied record": (lambda at: record(at, 2).write_bytes(b""), "Record 2 of the archive was changed"),
    "no first record": (lambda at: record(at, 1).unlink(), "Record 1 of the archive is missing"),
    "no middle record": (lambda at: record(at, 2).unlink(), "Record 2 of the archive is missing"),
    "no last record": (lambda at: record(at, 3).unlink(), "Record 3 of the archive is missing"),
    "reordered records": (lambda at: swap(record(at, 1), record(at, 2)), "out of order"),
    "a repeated record": (lambda at: shutil.copy(record(at, 3), record(at, 4)), "out of order"),
    "a record far ahead": (lambda at: shutil.copy(record(at, 3), record(at, 10**11)), "Records 4 to"),
    "a stray file": (lambda at: shutil.copy(record(at, 3), at / "archive/chain/3"), "chain/3 is not a record"),
    "a hidden run": (lambda at: (at / "archive" / index_path("c", 2)).unlink(), "an audit cannot find"),
    "nothing left": (lambda at: shutil.rmtree(at / "archive"), "There is no record"),
}


@pytest.mark.parametrize("name", CHANGES)
async def test_a_change_is_found(name, head, tmp_path):
    assert (await verify(records(tmp_path), head)).problems == []
    change, expected = CHANGES[name]
    change(tmp_path)
    found = await verify(records(tmp_path))
    assert (expected in found.problems[0], found.head) == (True, None)


async def test_a_record_of_another_chain_with_the_same_key_is_found(head, tmp_path):
    await fill(records(tmp_path, "other"), "xy", "cd")
    shutil.copy(tmp_path / "other" / record_path(2), record(tmp_path, 2))
    assert "Record 2 of the archive does not follow" in (await verify(records(tmp_path))).problems[0]


async def test_a_forger_cannot_bring_their_own_key(head, tmp_path):
    shutil.rmtree(tmp_path / "archive")
    write_key(tmp_path / "archive" / "seal", "forger")
    await fill(records(tmp_path, key="archive/seal"), "ab", "cd")
    assert "not signed with this key" in (await verify(records(tmp_path))).problems[0]


async def test_only_a_head_kept_elsewhere_shows_that_the_end_was_cut_off(head, tmp_path):
    newer = await fill(records(tmp_path), "gh")
    assert (await verify(records(tmp_path), head)).head.digest == newer
    record(tmp_path, 4).unlink()
    (tmp_path / "archive" / "last").write_text("3")
    assert (await verify(records(tmp_path))).problems == []
    assert "removed or replaced" in (await verify(records(tmp_path), newer)).problems[0]


async def test_a_newer_format_is_named_as_such(head, tmp_path):
    line = b'{"format":2}'
    signature = keys.sign(records(tmp_path).private(), b"retinue archive\n" + line).encode()
    record(tmp_path, 4).write_bytes(line + b"\n" + signature + b"\n")
    assert "newer format" in (await verify(records(tmp_path))).problems[0]


async def test_an_archive_in_the_first_format_still_reads():
    folder = Path(__file__).with_name("archive-format-1")
    archive = Records(Archive(location="archive"), folder, "localhost", "default", str(folder / "key.pub"))
    assert ((found := await verify(archive)).problems, found.runs) == ([], 1)
    [place] = (await archive.runs("closed")).values()
    assert (await archive.history(place)).events[-1].HasField("workflow_execution_terminated_event_attributes")


def test_the_command_needs_only_a_location_and_a_public_key(head, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RETINUE_HOME", str(tmp_path / "home"))

    def run(*more):
        return CliRunner().invoke(build(), ["archive", "verify", "--location", "archive", *more])

    assert (run().exit_code, "without its public key" in run().output) == (1, True)
    for key in ("seal.pub", Path("seal.pub").read_text()):
        assert (run("--key", key, "--head", head).exit_code, head in run("--key", key).output) == (0, True)
    assert run("--key", "seal.pub", "--head", "0" * 64).exit_code == 1
    rewrite(record(tmp_path, 1), b"<a>", b"<x>")
    failed = run("--key", "seal.pub", "-o", "json")
    assert (failed.exit_code, json.loads(failed.stdout)["head"]) == (1, None)
