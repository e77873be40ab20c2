"""`retinue check`: its verdicts against a walk of every chain, its findings, diff and output."""

import copy
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from retinue.activities.project import Project
from retinue.cli.check import check
from retinue.cli.common import command
from retinue.core import Definitions, chains, keys
from retinue.core.authority import standing
from retinue.core.chains import ANYONE, Bar, Graph
from retinue.core.changes import newly_allowed
from retinue.core.reach import grantees, survey

KEYS = [keys.public_line(keys.PrivateKey.generate()) for _ in range(3)]

TOOLS = '''
from retinue.core import tool

print("noise on import")

@tool(permission="records.delete")
def delete_record(record_id: int):
    """Delete a customer record."""

@tool(read_only=True)
def find_record(name: str):
    """Find a customer by name."""

@tool(confirm=True)
def send_mail(to: str):
    """Send mail."""
'''

BASE = {
    "agents": {
        "desk": {"tools": ["tools:send_mail"], "connected": {"records": {"history": 2}}},
        "records": {
            "description": "Keeps records.",
            "permissions": ["records.delete"],
            "private": ["pin"],
            "tools": ["tools:delete_record", "tools:find_record"],
        },
    },
    "approvals": {"records.delete": {"by": ["stewards"], "quorum": 2, "also_when": "arguments.record_id < 10"}},
    "approvers": {
        "ann": {"key": "ann.pub", "roles": ["stewards"]},
        "bo": {"key": KEYS[1], "roles": ["stewards"]},
    },
}


def edited(edits):
    """BASE with each `a/b/c` path set. None removes the key."""
    document = copy.deepcopy(BASE)
    for path, value in edits.items():
        *parents, last = path.split("/")
        at = document
        for key in parents:
            at = at.setdefault(key, {})
        at.pop(last) if value is None else at.update({last: copy.deepcopy(value)})
    return document


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Checks BASE with edits. `old` gives the edits of an earlier file in another folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RETINUE_MODEL", raising=False)
    Path("tools.py").write_text(TOOLS)
    Path("ann.pub").write_text(KEYS[0])
    Path("elsewhere").mkdir()
    app = typer.Typer()
    app.command()(command(check, offline=True))

    def run(edits, *options, old=None):
        Path("agents.yaml").write_text(json.dumps(edited(edits), indent=1))
        if old is not None:
            Path("elsewhere/old.yaml").write_text(json.dumps(edited(old), indent=1))
            options += ("--diff", "elsewhere/old.yaml")
        return CliRunner().invoke(app, options, catch_exceptions=False)

    return run


@pytest.fixture
def data(run):
    return lambda edits, **more: json.loads(run(edits, "-o", "json", **more).stdout)


def rows(text):
    return [re.split(r"  +", line.strip()) for line in text.splitlines() if line.startswith("  ")]


# Verdicts


def random_definitions(rng):
    """Half of them are tangled: large, with no depth limits, and with a permission on every link."""
    tangled = rng.random() < 0.5
    names, permissions = [f"a{n}" for n in range(7 if tangled else rng.randint(2, 7))], ["p", "q", "r"]
    agents = {}
    for index, name in enumerate(names):
        held = rng.sample(permissions, rng.randint(1 + tangled, 3))
        tools = [
            {"activity": f"t{n}", "permission": rng.choice([*held, None])}
            | {"read_only": rng.random() < 0.3, "confirm": rng.random() < 0.2}
            for n in range(2)
        ]
        agents[name] = {
            "entry": rng.random() < 0.2,
            "permissions": held,
            "tools": tools,
            "budget": {"depth": None if tangled else rng.choice([None, None, None, 0, 1, 2, 3])},
            "grants": {
                permission: rng.sample([*names, "user", "far/away"], 3)
                for permission in [*held, f"{name}.t0"]
                if rng.random() < 0.3
            },
            "connected": {
                child: {
                    "permission": rng.choice(held if tangled else [*held, None, None]),
                    "confirm": rng.random() < 0.1,
                }
                for child in [*names[index + 1 :], "queued", "remote"]
                if rng.random() < (0.7 if child in names else 0.15)
            },
        }
    rules = {each: {"by": ["ann"], "also_when": rng.choice([None, "true"])} for each in rng.sample(permissions, 2)}
    agents["idle"] = {"permissions": permissions}
    services = {"queued": {"task_queue": "other"}, "remote": {"a2a": "http://127.0.0.1:1"}}
    return {"agents": agents, "approvals": rules, "services": services}


def catalog_of(document):
    return Project(Definitions.model_validate(document)).current()


def every_chain(catalog):
    """(caller, agent, call, bars at the links, bars at the call, chain) for each chain in turn."""

    def walk(caller, user, chain, before, depth):
        agent = chain[-1]
        own_depth = catalog.agents[agent].budget.depth
        depth = (8 if own_depth is None else own_depth) if depth is None else depth
        depth = depth if own_depth is None else min(depth, own_depth)
        for name, choice in catalog.choices[agent].items():
            if choice.source is None:
                continue
            ruling = standing(catalog, [catalog.link(each) for each in chain], user, choice).verdict
            rule = catalog.definitions.approvals.get(choice.permission)
            own = Bar.APPROVAL if ruling == "approval" else Bar.CONDITIONAL if rule and rule.also_when else 0
            own = Bar(own | (Bar.CONSENT if choice.confirm else 0))
            if choice.offer.kind == "agent" and name != "remote" and depth < 1:
                own = Bar.DEPTH
            own = Bar.NONE if before & Bar.CUT else Bar.DENIED if ruling == "denied" else own
            if name not in catalog.agents or choice.permission or choice.confirm:
                yield caller, agent, name, before, own, tuple(chain)
            if name in catalog.agents:
                yield from walk(caller, user, [*chain, name], own if own & Bar.CUT else before | own, depth - 1)

    for entry in catalog.entries:
        yield from walk(entry, ANYONE, [entry], Bar.NONE, None)
    named = [(each, name) for name, a in catalog.agents.items() for some in a.grants.values() for each in some]
    for name in {name for each, name in named if each == "far/away"}:
        yield from walk("far/away", ANYONE, ["far/away", name], Bar.NONE, 99)
    for entry in catalog.entries if any(each == "user" for each, _ in named) else ():
        yield from walk("user", ANYONE.replace(permissions=[]), [entry], Bar.NONE, None)


def surveyed(catalog):
    reached = survey(Graph(catalog), grantees(catalog))
    return {(r.caller, r.agent, r.choice.offer.name, r.before, r.own): r.chain for r in reached}


def test_the_verdicts_are_those_of_every_chain_and_merging_misses_none(monkeypatch):
    only_possible = 0
    for seed in range(100):
        catalog = catalog_of(random_definitions(random.Random(seed)))
        truth = set(every_chain(catalog))
        verdicts = {each[:-1] for each in truth}
        exact = surveyed(catalog)
        assert exact.keys() == verdicts, seed
        assert {(*key, chain) for key, chain in exact.items()} <= truth, seed
        with monkeypatch.context() as patch:
            patch.setattr(chains, "WORK", 0)
            merged = surveyed(catalog)
        assert merged.keys() >= verdicts, seed
        assert {(*key, chain) for key, chain in merged.items() if chain} <= truth, seed
        only_possible += len(merged) - len(verdicts)
    assert only_possible, "No graph was hard enough to test merging."


def test_a_call_that_was_denied_on_every_chain_and_no_longer_is_always_shows_in_the_diff():
    opened = 0
    for seed in range(40):
        rng = random.Random(seed)
        document = random_definitions(rng)
        old = catalog_of(document)
        assert newly_allowed(old, old, survey(Graph(old), grantees(old))) == []
        rng.choice(list(document["agents"].values())).update(permissions=["p", "q", "r"], budget={})
        new = catalog_of(document)
        then, now = ({c[:3] for c in every_chain(each) if not (c[3] | c[4]) & Bar.CUT} for each in (old, new))
        changes = newly_allowed(old, new, survey(Graph(new), grantees(new)))
        shown = {(c.reach.caller, c.reach.agent, c.reach.choice.offer.name) for c in changes if c.reach}
        assert now - then <= shown, seed
        opened += len(now - then)
    assert opened


def test_the_one_free_chain_among_a_hundred_quintillion_is_found():
    layers = [["root"], *([f"a{layer}.{n}" for n in range(10)] for layer in range(20)), ["vault"]]
    agents = {
        name: {"connected": dict.fromkeys(below), "permissions": ["open"] if name[-1] in "t7" else []}
        for layer, below in zip(layers, [*layers[1:], []], strict=True)
        for name in layer
    }
    agents["root"]["budget"] = {"depth": 21}
    agents["vault"]["tools"] = [{"activity": "open", "permission": "open"}]
    free, denied = survey(Graph(catalog_of({"agents": agents})), {})
    assert (free.verdict, denied.verdict) == ("free", "denied")
    assert free.chain == ("root", *(f"a{layer}.7" for layer in range(20)), "vault")


def test_the_table_says_what_each_call_needs_and_from_whom(run):
    result = run({"agents/records/entry": True})
    assert result.exit_code == 0 and "Errors: 0. Warnings: 0. Advice: 0." in result.stdout
    stewards = "needs approval by 2 of stewards"
    assert [row for row in rows(result.stdout) if row[0] != "CALL"] == [
        ["send_mail", "write", "desk.send_mail", "desk", "free; needs the user's consent"],
        [
            "delete_record",
            "write",
            "records.delete",
            "desk → records",
            f"{stewards} (desk does not hold records.delete)",
        ],
        ["find_record", "open read", "-", "desk → records", "free"],
        ["delete_record", "write", "records.delete", "records", f"{stewards} when arguments.record_id < 10"],
        ["find_record", "open read", "-", "records", "free"],
    ]


def test_a_gated_link_a_denied_link_and_depth_show_on_the_calls_behind_them(run):
    def verdict(edits):
        front = {"agents": {"front": {"connected": {"desk": None}, "entry": True} | edits.pop("front", {})}}
        edits = {"agents/front": front["agents"]["front"], "agents/desk/permissions": ["enter"], **edits}
        return [row[-1] for row in rows(run(edits).stdout) if row[0] == "find_record"][-1]

    gate = {"agents/desk/connected/records/permission": "enter"}
    assert verdict({**gate}).startswith("denied at the link desk → records: front does not hold enter")
    assert verdict({**gate, "approvals/enter": {"by": ["ann"]}}) == (
        "the link desk → records needs approval by ann (front does not hold enter)"
    )
    assert verdict({"front": {"budget": {"depth": 1}}}).endswith("the budget's depth is used up")


def test_services_and_outside_callers_are_listed(run, data):
    edits = {
        "services": {
            "hr": {"task_queue": "hr", "description": "Staff"},
            "bank": {"a2a": "http://127.0.0.1:1"},
        },
        "agents/desk/connected": {"hr": None, "bank": None},
        "agents/records/grants": {"records.delete": ["billing/collector"]},
    }
    found = {(each["caller"], each["call"]): each for each in data(edits)["reach"]}
    assert (found["desk", "hr"]["effect"], found["desk", "bank"]["effect"]) == ("service", "a2a")
    granted = found["billing/collector", "delete_record"]
    assert (granted["verdict"], granted["chain"]) == ("conditional", ["billing/collector", "records"])
    assert granted["stops"][0]["approvers"] == ["ann", "bo"]
    assert run(edits).stdout.count("cannot be seen from here") == 2


# Findings


def activities(descriptions):
    return [{"activity": f"t{n}", "description": each} for n, each in enumerate(descriptions)]


NEEDS_INPUT = {"agents/records/inputs/customer": {}}
STEP = {"description": "Purge", "steps": [{"call": "delete_record"}]}


@pytest.mark.parametrize(
    ("level", "code", "edits"),
    [
        ("error", "definition", {"agents/desk/colour": "red"}),
        ("error", "definition", {"agents/records/connected/desk": {}}),
        ("error", "unsatisfiable-rule", {"approvals/records.delete/quorum": 3}),
        ("error", "unsatisfiable-rule", {"approvers/bo/user": "ANN"}),
        ("error", "step-inputs", {"agents/records/topics/purge": STEP}),
        ("warning", "unknown-approver", {"approvals/records.delete/by": ["stewards", "anne"]}),
        ("warning", "unused-rule", {"approvals/record.delete": {"by": ["ann"]}}),
        ("warning", "unused-grant", {"agents/desk/grants": {"records.delete": ["desk"]}}),
        ("warning", "unused-grant", {"agents/desk/grants": {"desk.send_mail": ["records"]}}),
        (
            "warning",
            "unused-grant",
            {
                "agents/records/grants": {"records.delete": ["desk"]},
                "agents/desk/permissions": ["records.delete"],
            },
        ),
        (
            "warning",
            "implicit-permission",
            {"agents/records/permissions": ["records.delete", "desk.send_mail"]},
        ),
        ("warning", "always-denied", {"approvals": {}}),
        ("warning", "too-deep", {"agents/desk/budget/depth": 0}),
        ("warning", "unreachable-agent", {"agents/desk/connected": None}),
        ("warning", "exposed-input", {**NEEDS_INPUT, "agents/desk/connected/records/history": "none"}),
        ("warning", "exposed-input", {"agents/records/inputs/pin": {"required": False}}),
        ("warning", "missing-description", {"agents/records/description": None}),
        ("warning", "overlapping-descriptions", {"agents/desk/tools": activities(["Keep the record"])}),
        ("warning", "no-model", {"agents/desk/topics/rhyme": {"description": "Rhyme", "prompt": "Rhyme."}}),
        ("advice", "unbound-input", NEEDS_INPUT),
        ("advice", "unused-permission", {"agents/desk/permissions": ["spare"]}),
        ("advice", "many-choices", {"agents/desk/tools": activities(f"Report {n}" for n in range(30))}),
        (
            "advice",
            "could-be-topic",
            {"agents/poet": {"description": "Rhymes"}, "agents/desk/connected/poet": {}},
        ),
        ("advice", "could-be-split", {"agents/desk/tools": activities(f"subject{n}" for n in range(10))}),
        (
            "advice",
            "could-be-split",
            {
                "agents/records/permissions": ["records.delete", "menu.read"],
                "agents/records/grants": {"menu.read": ["desk"]},
                "agents/records/knowledge/menu": {"folder": ".", "permission": "menu.read"},
            },
        ),
    ],
)
def test_each_mistake_is_found_alone_and_only_errors_fail(run, level, code, edits):
    result = run(edits, "-o", "json")
    [found] = json.loads(result.stdout)["findings"]
    assert (found["level"], found["code"], found["file"]) == (level, code, "agents.yaml")
    line = Path("agents.yaml").read_text().splitlines()[found["line"] - 1]
    assert isinstance(found["at"][-1], int) or f'"{found["at"][-1]}"' in line
    assert result.exit_code == (level == "error")
    assert run(edits, "--fail-on", "warning").exit_code == (level != "advice")


@pytest.mark.parametrize(
    "edits",
    [
        {**NEEDS_INPUT, "agents/desk/connected/records/inputs/customer": "{{ user.name }}"},
        {"agents/records/topics/purge": STEP | {"steps": [{"call": "delete_record", "with": {"record_id": 1}}]}},
        {"agents/desk/tools": activities(["Get the user", "Set the user"])},
        {"agents/desk/tools": activities(f"Report {n}" for n in range(29))},
        {"agents/desk/topics/rhyme": {"description": "Rhyme", "prompt": "Rhyme."}, "model": "openai:any"},
        {"agents/records/grants": {"records.delete": ["desk", "user", "billing/collector"]}},
        {"agents/desk/permissions": ["records.delete"], "agents/desk/budget/depth": 1},
        {"mcp_servers/shop/command": ["never-started"], "agents/desk/mcp/shop/search": {}},
    ],
)
def test_sound_definitions_get_no_finding(data, edits):
    assert data(edits)["findings"] == []


def test_a_missing_file_is_an_error_in_json_too(run):
    result = run({}, "-f", "absent.yaml", "-o", "json")
    assert result.exit_code == 1
    assert "Cannot read absent.yaml" in json.loads(result.stdout)["findings"][0]["message"]


# Comparing


LINK, RULE = "agents/desk/connected/records", "approvals/records.delete"
SHOP = {"agents/desk/mcp/shop/search": {}, "mcp_servers/shop/command": ["shop"]}


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ({}, {"agents/desk/permissions": ["records.delete"]}, "of records: conditional (was approval)"),
        ({"approvals": {}}, {}, "delete_record of records: approval (was denied)"),
        ({"agents/desk/tools": []}, {}, "send_mail of desk: free with consent (was out of reach)"),
        ({"agents/desk/budget/depth": 0}, {}, "find_record of records: free (was denied)"),
        ({}, {"agents/records/grants": {"records.delete": ["far/away"]}}, "far/away can reach delete_record"),
        ({}, {"agents/records/entry": True}, "records can reach delete_record"),
        ({}, {f"{RULE}/quorum": 1}, "falls from 2 to 1"),
        ({}, {f"{RULE}/expires": "7d"}, "168h (was 24h)"),
        ({}, {f"{RULE}/also_when": None}, "no longer needs approval when arguments.record_id < 10"),
        ({}, {"approvers/cy": {"key": KEYS[2], "roles": ["stewards"]}}, "cy can now approve records.delete"),
        ({f"{LINK}/confirm": True}, {}, "no longer needs the user's consent"),
        ({}, {f"{LINK}/history": None}, "hands over history: all (was 2)"),
        ({f"{LINK}/task": "message"}, {}, "lets the planner write task"),
        ({}, {"agents/records/private": []}, "pin is no longer private"),
        ({f"{LINK}/hidden": True}, {}, "now offered to the planner"),
        (SHOP | {"agents/desk/mcp/shop/search": {"confirm": True}}, SHOP, "free (was free with consent)"),
        (SHOP, SHOP | {"agents/desk/mcp/shop/search": {"idempotent": True}}, "can now be retried"),
    ],
)
def test_the_diff_shows_a_loosening_and_not_its_reverse(run, old, new, says):
    result = run(new, "--fail-on", "change", old=old)
    assert says in result.stdout and result.exit_code == 1
    result = run(old, "--fail-on", "change", old=new)
    assert says not in result.stdout
    if "approvals" not in old:  # Removing a rule also removes its `also_when`.
        assert "Nothing is newly allowed" in result.stdout and result.exit_code == 0


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ({}, {"approvers/bo/key": KEYS[2]}, "bo approves records.delete with a new key"),
        ({}, {"approvers/bo/user": "robert"}, "in the sessions of bo"),
        (
            NEEDS_INPUT,
            NEEDS_INPUT | {f"{LINK}/inputs/customer": "{{ card }}"},
            "binds customer to {{ card }}",
        ),
        (SHOP, SHOP | {"mcp_servers/shop/env": ["ROOT_TOKEN"]}, "now goes to shop with ROOT_TOKEN"),
    ],
)
def test_the_diff_shows_what_was_swapped(data, old, new, says):
    [change] = data(new, old=old)["changes"]
    assert says in change["message"] and change["line"] > 1


def test_tools_keys_and_folders_that_are_gone_do_not_stop_the_diff(run):
    old = {
        "agents/desk/tools": ["tools:send_mail", "tools:send_fax"],
        "agents/desk/knowledge/faq": "faq",
        "approvers/cy": {"key": "cy.pub"},
    }
    result = run({f"{RULE}/quorum": 1}, old=old)
    assert result.exit_code == 0 and "falls from 2 to 1" in result.stdout
    for note in ("tools:send_fax no longer loads", "key of cy, cy.pub, cannot be read", "today's tools.py"):
        assert note in result.stdout


def test_a_whole_earlier_checkout_shows_changes_inside_tools_and_keys(data):
    shutil.copy("tools.py", "elsewhere")
    Path("elsewhere/ann.pub").write_text(KEYS[2])
    Path("tools.py").write_text(TOOLS.replace("confirm=True", ""))
    found = data({}, old={})
    assert [each["message"] for each in found["changes"]] == [
        "desk can reach send_mail of desk: free (was free with consent).",
        "ann approves records.delete with a new key.",
    ]
    assert found["notes"] == []


def test_an_earlier_file_that_is_invalid_or_absent_is_an_error_that_names_it(run):
    result = run({}, old={"agents/desk/colour": "red"})
    assert result.exit_code == 1 and re.search(r"elsewhere/old\.yaml:\d+: agents\.desk\.colour", result.stdout)
    result = run({}, "--diff", "absent.yaml")
    assert result.exit_code == 1 and "There is no absent.yaml" in result.stdout


# Output


def test_the_diagram_marks_escalations_and_denials(run):
    assert run({}, "--mermaid").stdout.splitlines() == [
        "flowchart LR",
        '  n0(["desk"])',
        '  n1["records"]',
        '  n0 ==>|"escalates to records.delete"| n1',
    ]
    assert '==>|"denied records.delete"|' in run({"approvals": {}}, "--mermaid").stdout
    assert "n0 --> n1" in run({"agents/records/grants": {"records.delete": ["desk"]}}, "--mermaid").stdout
    assert 'n2["direction#32;TB"]' in run({"agents/direction TB": {}}, "--mermaid").stdout


def test_names_stay_text_in_the_terminal_and_in_the_diagram(run):
    name, permission = '"]<b>[red]*x*', "a\x1b[2J\n  forged\u202e"
    edits = {
        f"agents/{name}": {
            "permissions": [permission],
            "tools": [{"activity": "t", "permission": permission}],
        },
        f"agents/desk/connected/{name}": {},
    }
    text = run(edits).stdout
    assert name in text and r"a\x1b[2J\n  forged\u202e" in text
    assert text.replace("\n", "").isprintable()
    assert 'n2["#34;#93;#60;b#62;#91;red#93;#42;x#42;"]' in run(edits, "--mermaid").stdout
