"""Providers that fail, and the keys that reach them."""

import asyncio
import socket
import time
from datetime import timedelta
from email.utils import formatdate

import model_server
import pytest
from model_server import (
    ANTHROPIC,
    CHAT,
    FORMATS,
    RESPONSES,
    anthropic,
    chat,
    chunk,
    error,
    events,
    function,
    responses,
    slowly,
    view,
)
from temporalio.exceptions import ApplicationError

from retinue.core.definitions import Model, Price
from retinue.core.transcript import Plan
from retinue.testing.model import Raw

provider, planner = model_server.provider, model_server.planner


async def fault(planner, model, **more):
    with pytest.raises(ApplicationError) as raised:
        await planner.plan(view(model, **more))
    return raised.value


@pytest.mark.parametrize("name", FORMATS)
async def test_a_status_decides_on_another_attempt_and_the_client_makes_none(provider, planner, name):
    statuses = dict.fromkeys((400, 401, 403, 404, 422), True) | dict.fromkeys((408, 429, 500, 503, 529), False)
    for status, final in statuses.items():
        provider.otherwise = error(status, "In the provider's words.")
        failed = await fault(planner, provider.model(name, settings={"max_retries": 3}))
        assert failed.non_retryable == final
        assert name in failed.message and "In the provider's words." in failed.message
    assert len(provider.received) == len(statuses)


@pytest.mark.parametrize("name", FORMATS)
async def test_retry_after_in_seconds_or_as_a_date(provider, planner, name):
    async def delay(header):
        provider.replies = [error(429, headers={"Retry-After": header})]
        return (await fault(planner, provider.model(name))).next_retry_delay

    assert await delay("5") == timedelta(seconds=5)
    assert 60 < (await delay(formatdate(time.time() + 100, usegmt=True))).total_seconds() <= 100
    assert await delay("86400") == timedelta(seconds=120)
    assert [await delay(header) for header in ("soon", "-1", "nan")] == [None] * 3


@pytest.mark.parametrize("name", FORMATS)
async def test_an_error_that_comes_as_http_200_counts_as_what_it_says(provider, planner, name):
    inner = [({"code": 401}, True), ({"code": 429}, False), ({"type": "invalid_request_error"}, True), ({}, False)]
    for on_text in (None, [].append):
        for fields, final in inner:
            provider.replies = [error(200, "Inside.", **fields)]
            failed = await fault(planner, provider.model(name), on_text=on_text)
            assert failed.non_retryable == final and "Inside." in failed.message


@pytest.mark.parametrize("name", FORMATS)
async def test_a_body_that_is_no_answer_is_worth_another_attempt(provider, planner, name):
    page = Raw(200, "<html>Sign in</html>", {"Content-Type": "text/html"})
    for reply in (page, Raw(200, '{"id": '), Raw(200, chat("Hi").body | {"choices": None}), Raw(200, "null")):
        provider.replies = [reply]
        assert not (await fault(planner, provider.model(name))).non_retryable


async def test_a_reply_with_no_usage_is_still_a_reply(provider, planner):
    provider.replies = [chat("Hi", usage=None, model="gpt-4o")]
    planned = await planner.plan(view(provider.model()))
    assert (planned.plan.text, planned.usage.tokens) == ("Hi", 0)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        (CHAT, chat("Half a", finish="length")),
        (CHAT, chat(None, function("pay", '{"amount":1}'), function("pay", '{"amo'), finish="length")),
        (CHAT, chat("x" * 600_000)),
        (RESPONSES, responses(status="incomplete", incomplete_details={"reason": "max_output_tokens"})),
        (ANTHROPIC, anthropic({"type": "tool_use", "id": "a", "name": "pay", "input": {}}, stop="max_tokens")),
    ],
)
async def test_a_cut_reply_has_no_calls_but_is_paid_for(provider, planner, name, reply):
    provider.replies = [reply]
    planned = await planner.plan(view(provider.model(name)))
    assert (planned.status, planned.plan, planned.usage.tokens) == ("cut", Plan(), 15)
    assert "max_tokens" in planned.why


@pytest.mark.parametrize(
    ("name", "reply", "why"),
    [
        (CHAT, chat(None), "empty"),
        (CHAT, chat(" \n", reasoning_content="Hm."), "empty"),
        (CHAT, chat("Part", finish="content_filter"), "refused"),
        (CHAT, chat(None, refusal="I will not."), "I will not."),
        (ANTHROPIC, anthropic(), "empty"),
        (ANTHROPIC, anthropic({"type": "text", "text": "Part"}, stop="refusal"), "refused"),
    ],
)
async def test_an_empty_or_refused_reply_is_no_reply(provider, planner, name, reply, why):
    provider.replies = [reply]
    planned = await planner.plan(view(provider.model(name)))
    assert (planned.status, planned.plan, planned.usage.tokens) == ("error", Plan(), 15)
    assert why in planned.why


@pytest.mark.parametrize("name", FORMATS)
async def test_a_stream_that_just_stops_is_no_reply(provider, planner, name):
    def stopped(request):
        whole = model_server.text_reply(request, "Half a reply")
        kept = whole.body.split("\n\n")[: 3 if name == ANTHROPIC else 2]
        return Raw(200, "\n\n".join(kept) + "\n\n", whole.headers)

    provider.replies, shown = [stopped], []
    assert not (await fault(planner, provider.model(name), on_text=shown.append)).non_retryable
    assert shown[0] == "Half a" and shown[-1] == ""


async def test_a_timeout_bounds_the_request(provider, planner):
    provider.replies = [slowly(1)]
    failed = await fault(planner, provider.model(timeout=0.05))
    assert not failed.non_retryable and "timeout of 0.05 s" in failed.message


async def test_a_server_that_is_down_is_worth_another_attempt(planner):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        failed = await fault(planner, Model(name=CHAT, base_url=f"http://{place}"))
    assert not failed.non_retryable and place in failed.message


async def test_cancelling_is_no_fault_and_tries_no_fallback(provider, planner):
    provider.replies = [slowly(1)]
    task = asyncio.create_task(planner.plan(view(provider.model(fallback=[ANTHROPIC]))))
    while not provider.received:
        await asyncio.sleep(0.005)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(provider.received) == 1


async def test_fallbacks_are_tried_in_order_and_all_usage_counts(provider, planner):
    provider.replies = [chat(None), error(500)]
    model = provider.model(fallback=["nowhere:m", RESPONSES, ANTHROPIC], price=Price(input=1e6, output=0))
    planned = await planner.plan(view(model))
    assert (planned.plan.text, planned.model, planned.usage.tokens) == ("Done.", ANTHROPIC, 30)
    assert planned.usage.cost == 10
    assert [each.body["model"] for each in provider.received] == ["m", "gpt-6.1-sol", "claude-test"]


async def test_when_all_fail_each_is_named_and_one_passing_fault_allows_another_attempt(provider, planner):
    provider.replies = [error(429, headers={"Retry-After": "7"}), error(401)]
    failed = await fault(planner, provider.model(fallback=[ANTHROPIC]))
    assert CHAT in failed.message and ANTHROPIC in failed.message
    assert (failed.non_retryable, failed.next_retry_delay) == (False, timedelta(seconds=7))


async def test_a_fallback_streams_from_the_start(provider, planner):
    provider.replies, shown = [events(chunk(content="Wro"), {"error": {"message": "Overloaded"}})], []
    await planner.plan(view(provider.model(fallback=[ANTHROPIC]), on_text=shown.append))
    assert shown == ["Wro", "", "Do", "Done."]


@pytest.mark.parametrize("name", FORMATS)
async def test_each_key_goes_only_where_it_belongs(provider, planner, monkeypatch, name):
    monkeypatch.setenv("OWN_KEY", "sk-own-key\n")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "sk-usual-token")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "sk-usual-admin")
    provider.otherwise = lambda request: error(401, f"Bad key in {request.headers}")
    await fault(planner, provider.model(name))
    failed = await fault(planner, provider.model(name, api_key_env="OWN_KEY", fallback=[name]))
    keys = [[key for key in ("sk-own", "sk-usual") if key in str(each.headers)] for each in provider.received]
    assert keys == [[], ["sk-own"], ["sk-usual"]]
    assert failed.message.count("[key]") == 2 and "sk-" not in failed.message
    assert failed.__cause__ is None


async def test_a_redirect_is_not_followed(provider, planner):
    provider.replies = [Raw(307, {}, {"Location": f"{provider.url}/elsewhere"})]
    assert (await fault(planner, provider.model(ANTHROPIC))).non_retryable
    assert len(provider.received) == 1


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (Model(name=RESPONSES), "OPENAI_API_KEY"),
        (Model(name=ANTHROPIC), "ANTHROPIC_API_KEY"),
        (Model(name=CHAT, api_key_env="NOT_SET"), "NOT_SET"),
        (Model(name="nowhere:m"), "nowhere"),
        (Model(name=CHAT, base_url="127.0.0.1:1/v1"), "must start with http"),
        (Model(name="gpt-6.1-sol"), "provider:name"),
        (Model(name="test"), "provider:name"),
    ],
)
async def test_a_model_that_cannot_be_built_says_why(planner, monkeypatch, model, named):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    await planner.warm([model])
    failed = await fault(planner, model)
    assert failed.non_retryable and named in failed.message and "api_key=" not in failed.message


async def test_temporal_waits_as_long_as_the_provider_asks(provider, retinue, write_project):
    times = []

    def timed(reply):
        return lambda _: times.append(time.monotonic()) or reply

    provider.replies = [timed(error(429, headers={"Retry-After": "2"})), timed("Hello."), error(401, "Bad key.")]
    running = await retinue(write_project(f"{{model: '{CHAT}', agents: {{desk: {{}}}}}}"), scripted=False)
    assert (await running.run("Hi")).reply == "Hello."
    assert times[1] - times[0] >= 2
    turn = await running.run("Hi")
    assert turn.status == "failed" and "Bad key." in str(turn) and len(provider.received) == 3
