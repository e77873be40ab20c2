"""Step topics: the interpreter alone, and then in a session."""

import json
import textwrap
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from retinue.core import limits
from retinue.core.answers import outcome
from retinue.core.definitions import Topic
from retinue.core.protocol import StepJob
from retinue.core.requests import User
from retinue.core.steps import advance
from retinue.core.transcript import Call, Citation, Result, merged


class Run:
    """Drives a topic as the workflow does. Each reply is a call's text, or the fields of its result."""

    def __init__(self, source, *replies, **given):
        topic = Topic.model_validate(YAML(typ="safe").load(textwrap.dedent(source)))
        job = StepJob(name="t", topic=topic, call="c1", next_call="c2", user=User(name="ann"), message="Hi", **given)
        self.calls, self.cursors, replies = [], [], list(replies)
        while True:
            move = advance(job)
            assert move.topic_call == "c1"
            self.variables = merged(job.variables, move.variables)
            if move.call is None:
                break
            assert move.call.id == job.next_call
            self.calls.append((move.call.name, move.call.arguments))
            self.cursors.append(json.dumps(move.cursor))
            reply = replies.pop(0)
            last = Result(call=move.call.id, **({"text": reply} if isinstance(reply, str) else reply))
            job = job.replace(
                cursor=json.loads(self.cursors[-1]),
                last=last,
                variables=merged(self.variables, last.variables),
                next_call=f"c{len(self.calls) + 2}",
            )
        assert not replies
        self.result = move.result
        self.questions = [arguments["question"] for name, arguments in self.calls if name == "ask_user"]


ORDER = """
    inputs: {count: {type: integer, required: false}}
    outputs: {total: {type: integer}}
    steps:
      - say: "Hello {{ user.name }}."
      - {ask: "How many?", into: count, expect: {type: integer, minimum: 1}, attempts: 2}
      - {call: price, with: {count: "{{ count }}"}, into: quote}
      - set: {total: "{{ quote.total }}"}
      - if: total > 100
        then: [say: "Dear: {{ total }}."]
        else: [say: "Cheap: {{ total }}."]
"""


def test_a_topic_asks_calls_branches_and_gives_outputs():
    cited = [Citation(knowledge="k", source="s")]
    run = Run(ORDER, "none", "3 please", {"data": {"total": 300}, "citations": cited})
    assert run.questions == ["Hello ann.\nHow many?", "I need a whole number, at least 1.\nHow many?"]
    assert run.calls[-1] == ("price", {"count": 3})
    assert run.result == Result(call="c1", text="Dear: 300.", data={"total": 300}, citations=cited)
    assert run.variables == {"total": 300}


@pytest.mark.parametrize("given", [{"inputs": {"count": 2}}, {"variables": {"count": "2"}}])
def test_what_is_known_is_not_asked(given):
    run = Run(ORDER, {"data": {"total": 5}}, **given)
    assert (run.calls, run.result.text) == ([("price", {"count": 2})], "Hello ann.\nCheap: 5.")


def test_an_invalid_variable_is_asked_for_a_bounded_number_of_times():
    run = Run(ORDER, "0", "1,234", variables={"count": -1})
    assert (len(run.questions), run.result.status) == (2, "error")
    assert "no valid answer for count in 2 tries" in run.result.text


@pytest.mark.parametrize("expect", ["{}", "{type: integer}", "{enum: [home, work]}"])
@pytest.mark.parametrize("answer", ["cancel", "Oh, never mind!"])
def test_a_user_can_leave_a_question_and_no_later_step_runs(expect, answer):
    run = Run(f"steps: [{{ask: Which, into: place, expect: {expect}}}, {{call: open_ticket}}]", answer)
    assert (len(run.calls), run.result.status) == (1, "error")
    said = outcome(None, Call(id="c1", name="t"), run.result)
    assert said == "t stopped. It was told to leave the request."


@pytest.mark.parametrize(("expect", "answer"), [("{enum: [keep, cancel]}", "cancel"), ("{}", "none")])
def test_an_answer_that_only_sounds_like_leaving_is_kept(expect, answer):
    run = Run(f'steps: [{{ask: Which, into: wish, expect: {expect}}}, {{say: "{{{{ wish }}}}"}}]', answer)
    assert (run.result.status, run.result.text) == ("ok", answer)


def test_loops_nest_and_their_lists_stay_out_of_the_cursor():
    source = """
        inputs: {rows: {type: array}}
        steps:
          - for_each: "{{ rows }}"
            as: row
            do:
              - for_each: [a, b]
                do:
                  - if: row != 'skipped'
                    then: [{call: mark, with: {at: "{{ row }}-{{ item }}"}, into: unused}]
              - {for_each: [], do: [say: never]}
    """
    run = Run(source, "1", "2", "3", "last", inputs={"rows": ["x", "skipped", "y"]})
    assert [arguments["at"] for _, arguments in run.calls] == ["x-a", "x-b", "y-a", "y-b"]
    assert run.result.text == "last"
    assert not any("skipped" in cursor or "unused" in cursor for cursor in run.cursors)


def test_a_loop_keeps_its_list_when_a_call_changes_the_variable():
    source = 'steps: [{for_each: "{{ ids }}", do: [{call: drop, with: {id: "{{ item }}"}}]}]'
    run = Run(source, {"variables": {"ids": [2, 3]}}, {"variables": {"ids": []}}, "", variables={"ids": [1, 2, 3]})
    assert [arguments["id"] for _, arguments in run.calls] == [1, 2, 3]


def test_a_local_lives_as_long_as_a_step_can_read_it():
    source = """
        steps:
          - {call: first, into: kept}
          - {for_each: [1, 2], do: [{say: "{{ kept }}"}, {call: second}]}
          - {call: third}
    """
    run = Run(source, {"data": "K" * 500}, "", "", "")
    assert run.result.text == "K" * 500 + "\n" + "K" * 500
    assert ['"kept"' in cursor for cursor in run.cursors] == [False, True, True, False]


@pytest.mark.parametrize("status", ["error", "rejected", "unknown"])
def test_a_failed_call_ends_the_topic_and_says_what_was_done(status):
    source = "steps: [set: {began: true}, call: one, call: two, call: three]"
    run = Run(source, "first done", {"status": status, "text": "No."})
    assert (run.result.status, run.variables) == (status, {"began": True})
    assert run.result.text == "t stopped. two: No.\nAlready done: one (first done)."


def test_answers_are_never_templates_and_private_values_never_reach_a_prompt():
    source = """
        steps:
          - {ask: "PIN?", into: pin, expect: {private: true}}
          - {ask: "Note?", into: note}
          - {call: check, with: {pin: "{{ pin }}", key: "{{ key }}"}, into: seen}
          - {prompt: "{{ note }} {{ seen | upper }} {{ pin }}", into: text}
    """
    run = Run(source, "p-991", "{{ key }}", "p-991 s3cret", "Fine.", variables={"key": "s3cret"}, private=["key"])
    assert run.calls[2:] == [
        ("check", {"pin": "p-991", "key": "s3cret"}),
        ("prompt_model", {"topic": "t", "prompt": "{{ key }} [PRIVATE] [PRIVATE] [private]"}),
    ]
    assert (run.result.text, run.variables) == ("Fine.", {"key": "s3cret"})


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ('steps: [say: "{{ nobody }}"]', "'nobody' is undefined"),
        ('steps: [if: "1 + 1"]', "neither true nor false"),
        ("steps: [for_each: orders]", "for_each needs a list"),
        ("steps: [set: {user: bob}]", "reserved"),
        ("{outputs: {n: {type: integer}}, steps: [set: {n: many}]}", "outputs are not valid"),
        ("{outputs: {n: {type: integer}}, steps: []}", "'n' is a required"),
        ("steps: [set: {big: \"{{ 'x' * 200000 }}\"}]", "over 128 KB"),
        ("steps: [{for_each: '{{ range(999) | list }}', do: [say: \"{{ 'x' * 9000 }}\"]}]", "over 128 KB"),
        ("steps: [{for_each: '{{ range(20000) | list }}', do: []}]", "steps without a call"),
    ],
)
def test_every_failure_is_a_result(source, why):
    run = Run(source)
    assert run.result.status == "error"
    assert why in run.result.text
    assert len(run.result.encode()) + len(json.dumps(run.variables)) < limits.RESULT


def test_a_preview_is_not_taken_for_the_whole_result():
    run = Run("steps: [{call: dump, into: all}]", {"text": "start", "stored": "digest"})
    assert (run.result.status, "too long" in run.result.text) == ("error", True)


AGENTS = """
    agents:
      desk:
        connected: {vault: {hidden: true}}
        topics:
          purge:
            description: Purge old records.
            steps:
              - {ask: "Which records?", into: ids, expect: {type: array, items: {type: integer}}}
              - for_each: "{{ ids }}"
                do: [{call: vault, with: {task: "Delete record {{ item }}"}, into: done}, say: "{{ done }}"]
      vault:
        permissions: [delete]
        tools: [tools:delete_record]
    approvals: {delete: {by: [sam]}}
    approvers: {sam: {key: sam.pub}}
"""

TOOLS = '''
    @tool(permission="delete")
    def delete_record(record_id: int) -> str:
        """Delete a record."""
        effect(record_id)
        return f"Deleted {record_id}."
'''


async def test_a_topic_passes_the_gate_and_survives_a_restart(retinue, write_project, ledger):
    agents = await retinue(write_project(AGENTS, TOOLS), scripted=False)
    turn = await agents.run("Purge old records", user="ann")
    session = turn.session
    assert turn.requests[0].question == "Which records?"
    turn = await agents.run("4 and 5", session=session, user="ann")
    assert (turn.requests[0].arguments, ledger()) == ({"record_id": 4}, [])
    await agents.stop_worker()
    await agents.start_worker()
    await agents.approve_as("sam", turn.requests[0])
    await agents.approve_as("sam", (await agents.wait(session)).requests[0])
    assert ((await agents.wait(session)).reply, ledger()) == ("Deleted 4.\nDeleted 5.", ["4", "5"])
    again = await agents.run("Purge old records", session=session, user="ann")
    assert again.requests[0].question == "Which records?"


async def test_the_example_in_the_manual(retinue, write_project, ledger):
    manual = (Path(__file__).parents[1] / "docs" / "topics.md").read_text()
    tools = '''
        @tool(read_only=True)
        def get_price(product: str) -> int:
            """Look up a price."""
            return 999

        @tool
        def place_order(product: str, count: int) -> str:
            effect(f"{count} {product}")
    '''
    agents = await retinue(write_project(manual.split("```yaml")[1].split("```")[0], tools), scripted=False)
    turn = await agents.run("Order a monitor", user="ann")
    assert turn.requests[0].question == "Ordering for ann.\nHow many do you need?"
    turn = await agents.run("2 please", session=turn.session, user="ann")
    assert (turn.reply, ledger()) == ("Ordered, for 1998.", ["2 monitor"])
    turn = await agents.run("Who painted the Mona Lisa?", session=turn.session, user="ann")
    assert turn.reply == "I can order hardware and quote its price."
