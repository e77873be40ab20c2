"""The codec endpoint, and the commands with encryption on."""

import asyncio
import contextlib
import json
import re
import stat
import subprocess
from pathlib import Path

import httpx
import pytest
from google.protobuf import json_format
from support import RETINUE, cli, environment
from temporalio.api.common.v1 import Payload, Payloads

from retinue.activities.encryption import new_key
from retinue.activities.payloads import KEYS
from retinue.client.codec_server import codec_server
from retinue.core.errors import RetinueError

UI = "http://localhost:8233"
PLAIN = json_format.MessageToDict(Payloads(payloads=[Payload(metadata={"encoding": b"json/plain"}, data=b'"hush"')]))


@contextlib.asynccontextmanager
async def endpoint(monkeypatch, token=None):
    monkeypatch.setenv(KEYS, new_key())
    async with (
        codec_server(f"{UI}/namespaces", 0, token=token) as url,
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
    ):
        yield http


async def test_only_the_named_ui_may_call_it_and_only_by_a_loopback_name(monkeypatch):
    async with endpoint(monkeypatch) as http:
        assert http.base_url.host == "127.0.0.1"
        encrypted = (await http.post("/encode", json=PLAIN)).json()
        assert encrypted["payloads"][0]["data"] != PLAIN["payloads"][0]["data"]
        allowed = await http.post("/decode", json=encrypted, headers={"Origin": UI})
        assert (allowed.json(), allowed.headers["Access-Control-Allow-Origin"]) == (PLAIN, UI)
        assert (await http.options("/decode", headers={"Origin": UI})).status_code == 204
        assert (await http.post("/decode", json=PLAIN)).json() == PLAIN

        for headers in ({"Origin": "http://localhost:9999"}, {"Origin": "null"}, {"Host": "localhost.example"}):
            refused = await http.post("/decode", json=encrypted, headers=headers)
            assert (refused.status_code, "Access-Control-Allow-Origin" in refused.headers) == (403, False)
        for body in (b"", b"[1]", b"\xff", b'{"payloads": 3}', b"[" * 100_000):
            assert (await http.post("/decode", content=body)).status_code == 400


async def test_off_loopback_it_needs_a_token(monkeypatch):
    async with endpoint(monkeypatch, token="sesame") as http:
        given = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer sesame"}]
        assert [(await http.post("/decode", json=PLAIN, headers=each)).status_code for each in given] == [401, 401, 200]
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(RetinueError, match="RETINUE_CODEC_TOKEN"):
            await codec_server(UI, 0, host).__aenter__()


def listening(folder):
    """The local addresses of the processes whose command line names the folder."""
    sockets = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if str(folder).encode() in (process / "cmdline").read_bytes():
                sockets |= {str(each.readlink()) for each in (process / "fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="It reads sockets from /proc")
async def test_dev_serves_the_web_uis_codec_and_everything_stays_private(write_project, tmp_path):
    file = write_project("""
        agents:
          front:
            topics: {greet: {description: Say hello., examples: [hello], reply: direct, steps: [{say: HUSH}]}}
        archive: {location: sealed}
    """)
    home = tmp_path / "home"
    env = environment(RETINUE_HOME=home, **{KEYS: new_key()})

    def run(*arguments):
        done = cli(*arguments, "-o", "json", cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with subprocess.Popen([RETINUE, "dev", "-f", file], env=env, stdout=subprocess.PIPE, text=True) as dev:
        try:
            said = ""
            while "Codec:" not in said and (line := await asyncio.to_thread(dev.stdout.readline)):
                said += line
            ui, codec = re.findall(r"http://\S+", said)
            async with httpx.AsyncClient(trust_env=False) as http:
                assert (await http.get(f"{ui}/api/v1/settings")).json()["Codec"]["Endpoint"] == codec
                assert (await http.post(f"{codec}/decode", json=PLAIN, headers={"Origin": ui})).json() == PLAIN
            addresses = listening(tmp_path)
            assert (len(addresses) > 5, set(addresses)) == (True, {"0100007F"})

            session = run("start", "hello HUSH")["session"]
            run("cancel", session)
            while not (exported := run("archive", "export"))["head"]:
                pass
        finally:
            dev.terminate()
    assert run("archive", "verify", "--head", exported["head"]["digest"])["runs"] == 1
    assert not [path for path in home.rglob("*") if path.is_file() and b"HUSH" in path.read_bytes()]
    folders = [home, *home.iterdir(), tmp_path / "sealed"]
    assert {stat.S_IMODE(each.stat().st_mode) for each in folders} == {0o700}

    # With the server's data gone, the audit has only the archive.
    for each in (home / "server").glob("temporal.db*"):
        each.unlink()
    assert "hello HUSH" in [each["text"] for each in run("audit", session) if each["kind"] == "message"]
