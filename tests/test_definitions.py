"""Reading agents files, and `@tool`."""

import datetime
import textwrap
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from support import edit

from retinue.activities.project import Project
from retinue.core import Context, DefinitionError, RetinueError, ToolError, keys, tool
from retinue.core.expressions import fill, render
from retinue.core.privacy import Mask

TOOLS = """
    @tool(permission="erase")
    def erase() -> None: ...

    def plain() -> None: ...

    @tool
    def loose(*values) -> None: ...
"""
KEY = keys.public_line(keys.PrivateKey.from_private_bytes(bytes(32)))


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("agents:\n  a:\n    conected: {}", 3, "Unknown key 'conected'. Did you mean 'connected'?"),
        ("agents:\n  a:\n    connected:\n      b: {histroy: 1}\n  b: {}", 4, "Did you mean 'history'?"),
        (
            "agents:\n  a:\n    connected:\n      sale:\n  sales: {}",
            4,
            "no agent or service 'sale'. Did you mean 'sales'?",
        ),
        ("agents:\n  a:\n    connected:\n      b: {history: some}\n  b: {}", 4, "all, none, or a number"),
        ("agents:\n  a:\n    connected:\n      b:\n        inputs: {x: y}\n  b: {}", 5, "no input of b 'x'"),
        ("agents:\n  a: {connected: {b: }}\n  b: {connected: {a: }}", 2, "cycle: a → b → a"),
        ("agents:\n  a:\n    tools:\n      - tools:erase", 4, "Add that to the permissions of a"),
        ("agents:\n  a:\n    tools:\n      - tools:eraze", 4, "Did you mean 'erase'?"),
        ("agents:\n  a:\n    tools: [tools:plain]", 3, "not decorated with @tool"),
        ("agents:\n  a:\n    tools: [tools:loose]", 3, "cannot be passed by name"),
        ("agents:\n  a:\n    tools: [absent:f]", 3, "No module named 'absent'"),
        ("agents:\n  a:\n    tools:\n      - {run: tools:erase, read_only: true}", 4, "set in its @tool"),
        ("agents:\n  a:\n    grants: {p: [nobody]}", 3, "no agent 'nobody'"),
        ("agents:\n  request: {}", 2, "reserved"),
        ("agents:\n  a/b: {}", 2, "no '/'"),
        ("agents:\n  a: {}\n  a: {}", 3, "duplicate key"),
        ("agents:\n  a:\n\tdescription: x", 3, "not valid YAML"),
        ("agents:\n  a:\n    instructions: '{{ oops'", 3, "not a valid template"),
        ("agents:\n  a:\n    private: [pin]\n    instructions: '{{ pin }}'", 4, "pin is private"),
        (
            "agents:\n  a:\n    private: [pin]\n    connected: {b: {inputs: {code: '{{ pin }}'}}}\n"
            "  b:\n    inputs: {code: {}}\n    topics:\n      t: {prompt: '{{ code }}'}",
            8,
            "code is private in b",
        ),
        ("agents: {a: {}}\napprovals:\n  p: {by: [x], expires: soon}", 3, "not a duration"),
        ("agents: {a: {permissions: [p]}}\napprovals:\n  p: {by: [x], also_when: '1 >'}", 3, "not a valid CEL"),
        ("agents: {a: {permissions: [p]}}\napprovals:\n  p: {by: [x], also_when: \"user == 'x'\"}", 3, "user.name"),
        ("agents: {a: {permissions: [pay]}}\napprovals:\n  pai: {by: [x], also_when: 'true'}", 3, "mean 'pay'"),
        ("agents: {a: {}}\napprovers:\n  x: {key: keys/x.pub}", 3, "retinue keys new x --out keys/x"),
        (f"agents: {{a: {{}}}}\napprovers:\n  x: {{key: {KEY}}}\n  y: {{key: {KEY} y}}", 4, "x has the same key"),
        ("agents:\n  a:\n    knowledge: {docs: absent}", 3, "no folder absent"),
        ("", 1, "must be a YAML mapping"),
        ("[" * 5000, 1, "nested more than"),
        ("a: &a [*a]", 1, "aliases are expanded"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)), 1, "aliases"),
        ("agents: !!python/object/apply:os.getcwd []", 1, "not valid YAML"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(write_project, text, line, expected):
    file = write_project(text, TOOLS)
    with pytest.raises(DefinitionError) as raised:
        Project(file)
    assert str(raised.value).startswith(f"{file}:{line}: ")
    assert expected in str(raised.value)


CLEAN = textwrap.dedent("""
    agents:
      no:
        description: Blåbær café
        instructions: |
          One
          Two
        connected:
          on: {history: none}
      on: {}
""")


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        f"---{CLEAN}\n\n...\n".encode(),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, data):
    (tmp_path / "agents.yaml").write_bytes(data)
    agents = Project(tmp_path / "agents.yaml").current().agents
    assert list(agents) == ["no", "on"]
    assert (agents["no"].description, agents["no"].instructions) == ("Blåbær café", "One\nTwo\n")


def test_a_file_in_another_encoding_too_large_or_missing_says_so(tmp_path):
    file = tmp_path / "agents.yaml"
    with pytest.raises(RetinueError, match="retinue init"):
        Project(file)
    for data, cause in [(CLEAN.encode("cp1252"), "UTF-8"), (b"#" * 9_000_000, "over 8 MB")]:
        file.write_bytes(data)
        with pytest.raises(DefinitionError, match=cause):
            Project(file)


def test_a_changed_file_or_key_is_read_again(write_project, tmp_path):
    (tmp_path / "x.pub").write_text(f"\ufeff{KEY} a comment\r\n")
    project = Project(write_project("agents: {a: {}}\napprovers: {x: {key: x.pub}}"))
    assert project.current().keys == {"x": KEY}
    edit(project.file, "{a: {}}", "{b: {}}")
    assert list(project.current().agents) == ["b"]
    (tmp_path / "x.pub").unlink()
    assert "Cannot read x.pub" in project.current().fault
    (tmp_path / "x.pub").write_text(KEY)
    assert project.current().fault is None


def test_two_projects_keep_their_own_tools_module(tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "agents.yaml").write_text("agents: {a: {tools: [tools:who]}}")
        (tmp_path / name / "tools.py").write_text(f"from retinue.core import tool\n@tool\ndef who(): return {name!r}")
    projects = [Project(tmp_path / name / "agents.yaml") for name in ("one", "two")]
    assert [each.current().functions["tools:who"]() for each in projects] == ["one", "two"]


class Line(BaseModel):
    count: Annotated[int, Field(ge=1)]


@tool
def order(ctx: Context, lines: list[Line], day: datetime.date, schema: Literal["a", "b"] = "a", tip: float = 0) -> str:
    """Place an order.

    Args:
        day: When to deliver.
    """
    return "placed"


def test_a_tool_takes_its_schema_from_its_signature_and_docstring():
    assert (order.name, order.summary, order.schema["required"]) == ("order", "Place an order.", ["lines", "day"])
    assert order.schema["properties"]["day"] == {"type": "string", "format": "date", "description": "When to deliver."}
    shown, keywords = order.bind({"lines": [{"count": "2"}], "day": "2030-01-02"})
    assert shown == {"lines": [{"count": 2}], "day": "2030-01-02", "schema": "a", "tip": 0}
    assert (keywords["lines"], keywords["day"]) == ([Line(count=2)], datetime.date(2030, 1, 2))


@pytest.mark.parametrize("wrong", [{"lines": [{"count": 0}]}, {"tip": "nan"}, {"ctx": {}}, {"schema": "c"}])
def test_a_tool_refuses_arguments_that_do_not_fit(wrong):
    with pytest.raises(ToolError, match=next(iter(wrong))):
        order.bind({"lines": [], "day": "2030-01-02"} | wrong)


def test_templates_treat_values_as_text_and_keep_types():
    assert render("<{{ text }}>", {"text": "{{ 7 * 7 }}"}) == "<{{ 7 * 7 }}>"
    assert fill({"a": "{{ order.items }}", "b": ["n={{ order.items }}"]}, {"order": {"items": [1]}}) == {
        "a": [1],
        "b": ["n=[1]"],
    }


@pytest.mark.parametrize(
    "template",
    [
        "{{ absent }}",
        "{{ ''.__class__.__mro__ }}",
        "{{ 'x' * n }}",
        "{% for _ in range(99999) %}0123456789{% endfor %}",
    ],
)
def test_a_template_cannot_escape_or_swell(template):
    with pytest.raises(ToolError):
        fill(template, {"n": 10**12})


def test_masking_hides_whole_values_only():
    mask = Mask(["pin", "person"], [{"pin": 7, "person": {"id": "AB-123"}, "other": "open"}])
    assert mask.text("7 in 1975, xAB-123x, open") == "[private] in 1975, x[private]x, open"
    assert mask.value({"n": 7, "m": 17}) == {"n": "[private]", "m": 17}
