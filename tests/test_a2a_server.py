"""The server, called by the A2A SDK's own client, and by Retinue."""

import asyncio
import contextlib
import json
import signal
import threading
import uuid
from types import SimpleNamespace

import httpx
import pytest
from a2a.client import A2AClientError, ClientConfig, create_client
from a2a.helpers import get_data_parts, get_message_text, new_data_part
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Message,
    Part,
    Role,
    SendMessageRequest,
    SubscribeToTaskRequest,
    TaskState,
)
from a2a.utils import errors
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route
from support import RETINUE, cli, environment, until

from retinue.client.a2a_server import BODY, Entry, application, listening
from retinue.client.a2a_tokens import Tokens, add_token
from retinue.core import limits
from retinue.core.errors import RetinueError
from retinue.testing import Raw, call

AGENTS = """
    agents:
      front:
        description: The front desk.
        instructions: House secret.
        permissions: [notes.write]
        tools: [tools:note, tools:send]
        connected: {teller: }
      teller:
        permissions: [pay]
        tools: [tools:pay]
      forms:
        entry: true
        outputs: {total: {type: integer}}
        knowledge: {rules: rules}
    approvals:
      pay: {by: [fay]}
    approvers:
      fay: {key: fay.pub}
"""
TOOLS = '''
    @tool(permission="pay")
    def pay(amount: int) -> str:
        """Pay an amount."""
        effect(f"pay {amount}")
        return "teller's private receipt"

    @tool(permission="notes.write")
    def note(ctx: Context) -> str:
        """Write a note."""
        effect(f"note by {ctx.user} with {ctx.variables}")
        return "noted"

    @tool(confirm=True)
    def send(to: str) -> str:
        """Send a letter."""
        effect(f"send {to}")
        return "sent"
'''
both_bindings = pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])


@pytest.fixture
async def served(retinue, write_project, tmp_path):
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules" / "fees.md").write_text("The fee is 7 euros.")
    agents = await retinue(write_project(AGENTS, TOOLS))
    agents.model.script("front", lambda prompt: f"You said: {prompt.message}")
    agents.model.script("front", call("note"), when="note")
    agents.model.script("front", call("ask_user", question="Which?"), call("send", to="Bo"), "Sent.", when="letter")
    agents.model.script("front", call("teller", task="Pay"), "Paid.", when="pay")
    agents.model.script("teller", call("pay", amount=5))
    file = tmp_path / "tokens.jsonl"
    tokens = {"ana": add_token(file, "ana"), "ben": add_token(file, "ben", [])}
    definitions = agents.project.current().definitions
    entries = {name: Entry(definitions.agents[name], agents) for name in definitions.entries}
    async with contextlib.AsyncExitStack() as running:
        http = await running.enter_async_context(httpx.AsyncClient(timeout=30, headers={"A2A-Version": "1.0"}))

        async def replica(**options):
            return await running.enter_async_context(listening(application(entries, Tokens(file), **options)))

        async def client(user="ana", binding="JSONRPC", streaming=False, at=None):
            own = httpx.AsyncClient(timeout=30, verify=False, headers={"Authorization": f"Bearer {tokens[user]}"})
            config = ClientConfig(streaming=streaming, httpx_client=own, supported_protocol_bindings=[binding])
            await running.enter_async_context(own)
            return await create_client(at or url, config)

        url = await replica()
        yield SimpleNamespace(
            agents=agents, url=url, file=file, tokens=tokens, client=client, replica=replica, http=http
        )


def request(text, *more, at_once=False, **fields):
    fields.setdefault("message_id", str(uuid.uuid4()))
    message = Message(role=Role.ROLE_USER, parts=[Part(text=text), *more], **fields)
    return SendMessageRequest(message=message, configuration={"return_immediately": at_once})


async def send(client, *args, **fields):
    [response] = await collect(client.send_message(request(*args, **fields)))
    return response.task


async def collect(events):
    return [each async for each in events]


def state(task):
    return TaskState.Name(task.status.state).removeprefix("TASK_STATE_")


def reply(task):
    return task.artifacts[0].parts[0].text


def streamed(events):
    """The reply, as a front end puts it together."""
    text = ""
    for update in (each.artifact_update for each in events if each.artifact_update.artifact.artifact_id == "reply"):
        text = (text if update.append else "") + update.artifact.parts[0].text
    return text


@both_bindings
async def test_a_context_is_a_session_and_any_replica_handles_a_resend_once(served, ledger, binding):
    one, two = await served.client(binding=binding), await served.client(binding=binding, at=await served.replica())
    first, again = await asyncio.gather(*(send(each, "note", message_id="m/1") for each in (one, two)))
    assert (state(first), reply(first), again) == ("COMPLETED", "noted", first)
    assert ledger() == ["note by ana with {}"]

    second = await send(two, "héllo", context_id=first.context_id)
    assert (reply(second), second.context_id) == ("You said: héllo", first.context_id)
    assert "noted" in served.agents.model.prompts[-1].text
    assert await two.get_task(GetTaskRequest(id=first.id)) == first

    async def first_page():
        page = await one.list_tasks(ListTasksRequest(page_size=1))
        return page.total_size == 2 and page

    page = await until(first_page)
    rest = await one.list_tasks(ListTasksRequest(page_token=page.next_page_token))
    assert ([each.id for each in [*page.tasks, *rest.tasks]], rest.next_page_token) == ([second.id, first.id], "")
    with pytest.raises(errors.TaskNotCancelableError):
        await one.cancel_task(CancelTaskRequest(id=first.id))
    with pytest.raises(errors.UnsupportedOperationError):
        await send(one, "more", task_id=first.id)


async def test_questions_and_consents_need_input_and_a_resent_answer_counts_once(served, ledger):
    client = await served.client()
    task = await send(client, "letter")
    assert (state(task), get_message_text(task.status.message)) == ("INPUT_REQUIRED", "Which?")
    for _ in range(2):
        asked = await send(client, "yes", task_id=task.id, message_id="answer")
        assert (asked.id, state(asked), ledger()) == (task.id, "INPUT_REQUIRED", [])
    [consent] = get_data_parts(asked.status.message.parts)[0]["requests"]
    assert (consent["kind"], consent["arguments"]) == ("consent", {"to": "Bo"})
    assert "neither" in get_message_text((await send(client, "perhaps", task_id=task.id)).status.message)
    done = await send(client, "yes", task_id=task.id)
    assert (done.id, reply(done), ledger()) == (task.id, "Sent.", ["send Bo"])
    assert [each.id for each in (await client.list_tasks(ListTasksRequest(context_id=task.context_id))).tasks] == [
        task.id
    ]


async def test_an_approval_needs_a_signature_and_a_subscriber_sees_it_through(served, ledger):
    client = await served.client()
    task = await send(client, "pay")
    [approval] = get_data_parts(task.status.message.parts)[0]["requests"]
    assert (state(task), approval["tool"], "arguments" in approval) == ("AUTH_REQUIRED", "pay", False)
    with pytest.raises(errors.UnsupportedOperationError):
        await send(client, "yes", task_id=task.id)

    events = (await served.client(streaming=True)).subscribe(SubscribeToTaskRequest(id=task.id))
    assert (await anext(events)).task == task
    await served.agents.approve_as("fay", approval["id"])
    rest = await collect(events)
    assert (streamed(rest), state(rest[-1].status_update), ledger()) == ("Paid.", "COMPLETED", ["pay 5"])
    assert "receipt" not in str(rest) and "Calling pay" not in str(rest)


@both_bindings
async def test_a_user_reaches_only_their_own(served, binding, ledger):
    ana = await served.client(binding=binding)
    task = await send(ana, "letter", message_id="same")
    outside = await served.agents.run("letter", user="ben")

    async def listed():
        return (await ana.list_tasks(ListTasksRequest())).tasks

    assert [each.id for each in await until(listed)] == [task.id]
    for user, at in [("ben", served.url), ("ana", f"{served.url}/agents/forms")]:
        other, watcher = [await served.client(user, binding, streaming, at) for streaming in (False, True)]
        for attempt in (
            other.get_task(GetTaskRequest(id=task.id)),
            other.cancel_task(CancelTaskRequest(id=task.id)),
            send(other, "yes", task_id=task.id),
            collect(watcher.send_message(request("yes", task_id=task.id))),
            collect(watcher.subscribe(SubscribeToTaskRequest(id=task.id))),
        ):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt
        for context in (task.context_id, outside.session, "made-up' OR 1=1"):
            for sender in (other, watcher):
                with pytest.raises(errors.InvalidParamsError, match="no such context"):
                    await send(sender, "yes", context_id=context)
            assert not (await other.list_tasks(ListTasksRequest(context_id=context))).tasks
        assert not (await other.list_tasks(ListTasksRequest())).tasks
    own = await send(await served.client("ben", binding), "note", message_id="same")
    assert own.context_id != task.context_id and "the user ben does not hold notes.write" in reply(own)
    assert (await ana.get_task(GetTaskRequest(id=task.id)), ledger()) == (task, [])


async def test_a_caller_sets_neither_the_user_nor_variables(served, ledger):
    claims = {"user": "root", "variables": {"tier": "gold"}}
    client = await served.client()
    await send(client, "note", new_data_part(claims), metadata=claims)
    assert ledger() == ["note by ana with {}"]
    assert reply(await send(client, "see", new_data_part({"n": 42}))) == 'You said: see\n\n{"n":42}'


async def test_a_cancelled_task_leaves_its_context_usable(served):
    client = await served.client()
    task = await send(client, "pay", at_once=True)
    assert state(task) == "WORKING"
    assert state(await client.cancel_task(CancelTaskRequest(id=task.id))) == "CANCELED"
    assert [state(each) for each in (await client.list_tasks(ListTasksRequest(context_id=task.context_id))).tasks] == [
        "CANCELED"
    ]
    assert state(await send(client, "hello", context_id=task.context_id)) == "COMPLETED"
    assert state(await client.get_task(GetTaskRequest(id=task.id))) == "CANCELED"


async def test_outputs_and_citations_are_data_and_a_faults_words_stay_behind(served):
    served.agents.model.script("forms", call("rules", query="fee"), call("finish", findings="Seven.", total=7))
    task = await send(await served.client(at=f"{served.url}/agents/forms"), "What is the fee?")
    outputs, citations = (get_data_parts(each.parts)[0] for each in task.artifacts[1:])
    assert (reply(task), outputs) == ("Seven.", {"outputs": {"total": 7}})
    assert citations["citations"][0]["source"] == "fees.md"

    served.agents.model.script("front", Raw(401, {"error": {"message": "Bad key sk-123"}}))
    task = await send(await served.client(), "hello")
    assert state(task) == "FAILED" and "sk-123" not in str(task)
    assert "sk-123" in (await served.agents.wait(task.context_id)).reply


async def test_a_stream_has_progress_and_the_reply(served):
    client = await served.client(binding="HTTP+JSON", streaming=True)
    events = await collect(client.send_message(request("letter")))
    task = events[0].task
    assert (state(task), state(events[-1].status_update)) == ("WORKING", "INPUT_REQUIRED")
    events = await collect(client.send_message(request("The blue one", task_id=task.id)))
    assert "Calling send." in str(events) and state(events[-1].status_update) == "INPUT_REQUIRED"
    events = await collect(client.send_message(request("yes", task_id=task.id)))
    assert (events[0].task.id, streamed(events), state(events[-1].status_update)) == (task.id, "Sent.", "COMPLETED")
    assert events[-2].artifact_update.last_chunk


async def test_the_reply_streams_while_the_model_is_still_writing(served):
    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        body = {"id": "1", "created": 1, "model": "m", "object": "chat.completion.chunk", "choices": [choice]}
        return f"data: {json.dumps(body)}\n\n"

    seen = asyncio.Semaphore(0)
    note = {"index": 0, "id": "1", "type": "function", "function": {"name": "note", "arguments": "{}"}}
    replies = [("One moment", {"tool_calls": [note]}), ("It is", {"content": " noted."})]

    async def pieces():
        first, rest = replies.pop(0)
        yield chunk({"content": first})
        await seen.acquire()
        yield chunk(rest) + chunk({}, "stop")

    model = Route(
        "/chat/completions", lambda _: StreamingResponse(pieces(), media_type="text/event-stream"), methods=["POST"]
    )
    async with listening(Starlette(routes=[model])) as served.agents.model.url:
        events, shown = [], []
        async for event in (await served.client(streaming=True)).send_message(request("hello")):
            events.append(event)
            if event.HasField("artifact_update"):
                shown.append(streamed(events))
                if shown[-1] in ("One moment", "It is"):
                    seen.release()
    assert shown == ["One moment", "", "It is", "It is noted.", "It is noted."]


async def test_a_task_that_the_session_has_forgotten_is_not_called_completed(served, monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_REPLIES", 1)
    client = await served.client()
    served.agents.model.script("front", Raw(400, {}), when="fail")
    failed = await send(client, "fail")
    await send(client, "hello", context_id=failed.context_id)
    with pytest.raises(errors.TaskNotFoundError):
        await client.get_task(GetTaskRequest(id=failed.id))


async def test_a_revoked_token_stops_at_once_even_in_a_stream(served):
    held = threading.Event()
    served.agents.model.script("front", lambda prompt: held.wait(20) and "For ana only.")
    events = (client := await served.client(streaming=True)).send_message(request("hello"))
    task = (await anext(events)).task
    served.file.write_text(served.file.read_text().splitlines()[1])
    held.set()
    with pytest.raises(errors.InvalidRequestError, match="no longer valid"):
        await anext(events)
    with pytest.raises(A2AClientError, match="401"):
        await client.get_task(GetTaskRequest(id=task.id))


async def test_what_plain_http_gets(served):
    http, url = served.http, await served.replica(url="https://agents.example/", origins=["https://app.example"])
    card = await http.get(f"{url}/.well-known/agent-card.json")
    assert card.json()["supportedInterfaces"][0]["url"] == "https://agents.example/agents/front"
    assert "The front desk." in card.text and "secret" not in card.text and "teller" not in card.text
    assert (await http.get(f"{url}/agents/teller/.well-known/agent-card.json")).status_code == 404
    digest = json.loads(served.file.read_text().splitlines()[0])["sha256"]
    for path in ("/", "/message:send", "/agents/forms", "/agents/forms/tasks/x:cancel"):
        for header in ("", "Bearer", f"Bearer {digest}", f"Basic {served.tokens['ana']}"):
            refused = await http.post(url + path, headers={"Authorization": header})
            assert (refused.status_code, refused.headers["WWW-Authenticate"]) == (401, "Bearer")
    for origin, status in [("https://app.example", 200), ("https://other.example", 400)]:
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        assert (await http.options(f"{url}/message:send", headers=headers)).status_code == status

    async def chunks():
        for _ in range(2):
            yield b" " * BODY

    def saying(**part):
        return json.dumps({"message": {"messageId": "m", "role": "ROLE_USER", "parts": [part]}})

    http.headers["Authorization"] = f"Bearer {served.tokens['ana']}"
    for body, status, words in [
        (b" " * (BODY + 1), 413, "Too Large"),
        (chunks(), 413, "Too Large"),
        (saying(text="x" * 300_000), 400, "over 256 KB"),
        (saying(text=" "), 400, "empty"),
        (saying(url="https://files.example/a.pdf"), 400, "text and data parts only"),
        ("{}", 400, "message"),
        ("{", 400, "JSON"),
    ]:
        response = await http.post(f"{url}/message:send", content=body)
        assert response.status_code == status and words in response.text, words
    assert not served.agents.model.prompts


async def test_retinue_calls_retinue(served, retinue, tmp_path, monkeypatch, ledger):
    monkeypatch.setenv("DESK_TOKEN", served.tokens["ana"])
    (file := tmp_path / "caller.yaml").write_text(
        "agents: {main: {connected: {desk: {reply: direct}}}}\n"
        f"services: {{desk: {{a2a: '{served.url}/agents/front', token_env: DESK_TOKEN}}}}"
    )
    caller = await retinue(file)
    caller.model.script("main", call("desk"))
    turn = await caller.run("letter")
    for answer, asked in [("Blue", "Which?"), ("perhaps", 'May send(to="Bo") run?'), ("yes", "That was neither")]:
        assert turn.requests[0].question.startswith(asked)
        turn = await caller.run(answer, session=turn.session)
    assert turn.reply == "Sent."

    turn = await caller.run("pay")
    turn = await caller.run("I approve", session=turn.session)
    assert "approval of its own" in turn.requests[0].question and ledger() == ["send Bo"]
    [approval] = await until(lambda: served.agents.inbox(task_queues=[served.agents.task_queue]))
    await served.agents.approve_as("fay", approval)
    assert (await caller.run("Now", session=turn.session)).reply == "Paid."
    assert ledger() == ["send Bo", "pay 5"]


def test_the_tokens_file(tmp_path):
    file = tmp_path / "tokens.jsonl"
    token = add_token(file, "Zoë", ["pay"])
    line, tokens = file.read_text().strip(), Tokens(file)
    assert token not in line and file.stat().st_mode & 0o777 == 0o600
    file.write_bytes(f"\ufeff# Finance\r\n\r\n{line}".encode())
    second = add_token(file, "ben")
    assert (tokens.user(token).name, tokens.user(token).permissions) == ("Zoë", ["pay"])
    assert (tokens.user(second).permissions, tokens.user("")) == (None, None)
    for damaged, why in [(line.replace("permissions", "permisions"), ":2: permisions"), (line.replace("Z", "C"), ":2")]:
        file.write_text(f"{line}\n{damaged}")
        assert tokens.user(token) is None
        with pytest.raises(RetinueError, match=why):
            Tokens(file)
    file.write_text(line)
    assert tokens.user(token)
    file.unlink()
    assert tokens.user(token) is None


async def test_the_command_needs_a_token_and_brings_up_a_worker(tmp_path, tmp_path_factory, write_project, served):
    # The embedded server is the one that is already up.
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "server").symlink_to(tmp_path_factory.getbasetemp() / "temporal0")
    write_project(f"agents: {{solo: {{model: {{name: 'openai-chat:front', base_url: '{served.agents.model.url}'}}}}}}")
    env = environment(RETINUE_HOME=tmp_path / "home", RETINUE_TOKENS=tmp_path / "own.jsonl")
    refused = await asyncio.to_thread(cli, "serve", cwd=tmp_path, env=env)
    assert refused.returncode == 1 and "retinue tokens new" in refused.stderr
    made = await asyncio.to_thread(cli, "tokens", "new", "cy", "--permissions", "a, b", cwd=tmp_path, env=env)
    served.tokens["cy"] = made.stdout.strip()
    assert Tokens(tmp_path / "own.jsonl").user(served.tokens["cy"]).permissions == ["a", "b"]

    command = [RETINUE, "serve", "--port", "0"]
    process = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, env=env, stdout=asyncio.subprocess.PIPE)
    try:
        url = (await process.stdout.readline()).decode().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        assert reply(await send(await served.client("cy", at=url), "hello")) == "You said: hello"
    finally:
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0
