"""Conversations that outgrow a model's context window."""

import dataclasses

import model_server
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_server import chat, error, user, view
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from retinue.activities import compaction
from retinue.core import limits
from retinue.core.privacy import Mask
from retinue.core.transcript import Call, Plan, Result, Transcript

provider, planner = model_server.provider, model_server.planner


def turns(count, size=2048):
    pairs = ([user(f"Q{n} ".ljust(size, "q")), Plan(text=f"A{n} ".ljust(size, "a"))] for n in range(count))
    return [entry for pair in pairs for entry in pair]


def step(number, size):
    return [Plan(calls=[Call(id=f"c{number}", name="pay")]), Result(call=f"c{number}", text=f"R{number} " + "r" * size)]


def summarising(request):
    return request.messages[0]["content"].startswith("Summarise")


def applied(transcript, planned):
    """As the workflow does it."""
    if made := planned.compaction:
        return transcript.summarised(made.count, made.summary)
    return transcript


async def test_a_hundred_turns_fit_the_default_window(provider, planner):
    planned = await planner.plan(view(provider.model(), *turns(100), user("More"), instructions="i" * 16_000))
    assert planned.compaction is None and len(provider.received) == 1


async def test_the_largest_window_still_keeps_the_transcript_within_its_limit(provider, planner):
    asked = view(provider.model(context_tokens=10_000_000), *turns(150), user("More"))
    assert applied(asked.transcript, await planner.plan(asked)).size < limits.TRANSCRIPT / 2


@pytest.mark.filterwarnings("ignore:Model .* is deprecated")
async def test_a_published_window_is_used(provider, planner):
    assert (await planner.plan(view(provider.model("openai-chat:gpt-4"), *turns(10), user("More")))).compaction


async def test_old_turns_are_summarised_and_the_step_plans_on_the_summary(provider, planner):
    provider.replies, shown = ["They talked. " * 5000], []
    entries = [user("Hi", city="Oslo", pin="4711-x"), Plan(calls=[Call(id="c1", name="pay")])]
    entries += [Result(call="c1", text="Code 4711-x"), *turns(6), user("Now")]
    asked = view(provider.model(context_tokens=10_000), *entries, private=["pin"], on_text=shown.append)
    planned = await planner.plan(asked)
    first, second = provider.received
    assert summarising(first) and first.tools == [] and "Q0" in first.text and "4711-x" not in first.text
    assert "They talked." in second.text and "Q0" not in second.text and "Oslo" in second.text
    assert second.messages[-1]["content"] == "Now"
    assert len(planned.compaction.summary) <= 4000 and planned.usage.tokens == 30
    assert shown == ["Do", "Done."]

    await planner.plan(dataclasses.replace(asked, transcript=applied(asked.transcript, planned)))
    assert provider.received[2].text == second.text


async def test_what_a_summary_replaces_leaves_the_workers_memory(provider, planner):
    model, entries = provider.model(context_tokens=10_000), [*turns(2), user("More")]
    before = view(model, *entries)
    assert (await planner.plan(before)).compaction is None

    def cached():
        return {mark for mark, *_ in planner._connections.messages._cache} & set(before.transcript.marks)

    assert cached()
    assert (await planner.plan(view(model, *entries, *turns(9)[2:], user("Again")))).compaction
    assert not cached()


async def test_summaries_are_rare_and_build_on_each_other(provider, planner):
    provider.otherwise = lambda request: f"Summary {len(provider.received)}." if summarising(request) else "a" * 500
    transcript, summaries = Transcript(), []
    for _ in range(60):
        transcript = transcript.plus([user("q" * 500)])
        planned = await planner.plan(view(provider.model(context_tokens=10_000), transcript))
        transcript = applied(transcript, planned).plus([planned.plan])
        summaries += [planned.compaction.summary] if planned.compaction else []
    assert len(summaries) == 3
    assert summaries[1] in [each for each in provider.received if summarising(each)][2].text
    assert max(len(each.text) for each in provider.received) < 30_000


async def test_a_turn_that_overflows_alone_keeps_its_message_and_its_newest_result(provider, planner):
    transcript, compactions = Transcript().plus([user("Pay all of them")]), 0
    for number in range(12):
        transcript = transcript.plus(step(number, 7000))
        planned = await planner.plan(view(provider.model(context_tokens=10_000), transcript))
        transcript, compactions = applied(transcript, planned), compactions + bool(planned.compaction)
        assert provider.received[-1].text.count("Pay all of them") == 1
        assert provider.received[-1].messages[-1]["content"].startswith(f"R{number} ")
    assert compactions >= 2


@pytest.mark.parametrize("failure", [error(400), chat(None), chat("Half", finish="length")])
async def test_old_turns_are_left_out_if_no_summary_can_be_had(provider, planner, failure):
    provider.replies = [failure]
    planned = await planner.plan(view(provider.model(context_tokens=5000), *turns(6), user("Now")))
    assert planned.plan.text == "Done." and "left out" in planned.compaction.summary


async def test_a_passing_fault_loses_no_turns_until_the_third_attempt(provider, planner):
    provider.otherwise = lambda request: error(500) if summarising(request) else "Done."
    asked = view(provider.model(context_tokens=5000), *turns(6), user("Now"))
    environment = ActivityEnvironment()
    with pytest.raises(ApplicationError, match="HTTP 500"):
        await environment.run(planner.plan, asked)
    environment.info = dataclasses.replace(environment.info, attempt=3)
    assert "left out" in (await environment.run(planner.plan, asked)).compaction.summary


async def test_the_next_attempt_does_not_summarise_again(provider, planner):
    provider.replies = ["They talked.", error(500)]
    asked = view(provider.model(context_tokens=5000), *turns(6), user("Now"))
    with pytest.raises(ApplicationError):
        await planner.plan(asked)
    planned = await planner.plan(asked)
    assert (planned.compaction.summary, planned.usage.tokens, len(provider.received)) == ("They talked.", 30, 3)


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, code="context_length_exceeded"),
        error(400, "the request exceeds the available context size", type="exceed_context_size_error"),
        error(400, "prompt is too long: 9 tokens > 8 maximum"),
        error(413),
    ],
)
async def test_a_window_far_smaller_than_was_thought_is_found(provider, planner, refusal):
    provider.otherwise = lambda request: refusal if len(request.text) > 8000 else "Done."
    asked = view(provider.model(), *turns(100), user("Now"))
    planned = await planner.plan(asked)
    assert planned.plan.text == "Done." and applied(asked.transcript, planned).entries[-1] == user("Now")
    assert (await planner.complete(asked, provider.model(), "Translate")).plan.text == "Done."


async def test_a_message_that_can_never_fit_fails_its_own_turn_only(provider, planner):
    provider.otherwise = lambda request: error(413) if len(request.text) > 20_000 else "Done."
    entries = [*turns(1), user("x" * 200_000)]
    with pytest.raises(ApplicationError, match="too long for the model") as raised:
        await planner.plan(view(provider.model(), *entries))
    assert raised.value.non_retryable
    assert (await planner.plan(view(provider.model(), *entries, user("Sorry")))).plan.text == "Done."


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3000)), max_size=20), st.integers(1024, 20_000))
def test_a_summary_never_parts_a_call_from_its_result_or_loses_the_message(moves, room):
    entries = [user("M")]
    for number, (speaks, size) in enumerate(moves):
        entries += [Plan(text="ø" * size), user(f"M{number}.")] if speaks else step(number, size)
    message = [entry for entry in entries if hasattr(entry, "role")][-1]
    transcript = Transcript().plus(entries)
    if not (count := compaction.count(transcript, room)):
        assert transcript.size <= room * 1.25
        return
    summary = compaction.summary(transcript, count, "s" * 50_000, room)
    left = transcript.summarised(count, summary)
    assert not any(isinstance(entry, Result) for entry in left.entries[1:2])
    assert message in left.entries or summary.endswith(message.text)
    assert len(compaction.record(entries[:count], Mask([], []), room).encode()) <= room
    assert left.size < transcript.size and compaction.count(left, room) == 0


async def test_a_session_goes_on_from_its_summary_after_a_restart(provider, retinue, write_project):
    provider.otherwise = lambda request: "They talked." if summarising(request) else "a" * 1000
    agents = "{model: {name: 'openai-chat:m', context_tokens: 2000}, agents: {desk: {}}}"
    running = await retinue(write_project(agents), scripted=False)
    for number in range(3):
        await running.run(f"Q{number} " + "q" * 1000, session="long-talk", variables={"city": "Oslo"})
    await running.stop_worker()
    await running.start_worker()
    assert (await running.run("Last", session="long-talk")).status == "replied"
    assert sum(map(summarising, provider.received)) == 1
    last = provider.received[-1].text
    assert "They talked." in last and "Oslo" in last and "Q2" in last and "Q0" not in last
