"""Typed values in users' text, and whether the text is an order at all."""

import enum
from datetime import date
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from retinue.core import tool
from retinue.core.extraction import read_answer, read_request
from retinue.core.mood import Wording, mood
from retinue.core.phrasing import pieces
from retinue.core.slots import Slot, nested, slots_of


class Speed(enum.Enum):
    slow = "standard"
    fast = "next_day"


class Address(BaseModel):
    city: str
    zip_code: int


@tool
def delete_record(record_id: int):
    """Delete a customer record."""


@tool
def transfer(amount: float, from_account: int, to_account: int):
    """Transfer money between accounts."""


@tool
def open_ticket(summary: str, priority: Literal["low", "high"] | None = None, urgent: bool = False):
    """Open a support ticket."""


@tool
def ship(to: Address, speed: Speed, day: date | None = None):
    """Ship a parcel."""


@tool
def send_mail(email: str, body: str):
    """Send a mail."""


@tool
def close_tickets(ticket_ids: list[int]):
    """Close tickets."""


@tool
def cancel_order(order_id: str):
    """Cancel an order."""


@tool
def book_seats(seats: int):
    """Book seats."""


@tool
def convert(amount: float, from_currency: Literal["USD", "EUR"], to_currency: Literal["USD", "EUR"]):
    """Convert money."""


@tool(parameters={"properties": {"sku": {"type": ["string", "null"], "pattern": "^[A-Z]{2}-\\d+$"}}})
def restock(sku):
    """Restock a product."""


def read(function, text, careful=True):
    return read_request(text, slots_of(function.schema), Wording.of(function.name, function.summary), careful)


@pytest.mark.parametrize(
    ("function", "text", "values"),
    [
        (delete_record, "Delete record 42.", {"record_id": 42}),
        (delete_record, "delete 42 please", {"record_id": 42}),
        (delete_record, "Delete the record with id #42, thanks", {"record_id": 42}),
        (delete_record, "Delete record: 42", {"record_id": 42}),
        (delete_record, "Delete record no. 42", {"record_id": 42}),
        (delete_record, 'Delete record "42"', {"record_id": 42}),
        (delete_record, "delete record_id=42", {"record_id": 42}),
        (
            transfer,
            "Transfer $9.50 to account 2 from account 1",
            {"amount": 9.5, "from_account": 1, "to_account": 2},
        ),
        (transfer, "Transfer 50 from 1 to 2", {"amount": 50, "from_account": 1, "to_account": 2}),
        (open_ticket, "Open a ticket: battery is low, 3 times", {"summary": "battery is low, 3 times"}),
        (open_ticket, "Open a ticket: the summary is Wrong", {"summary": "the summary is Wrong"}),
        (
            open_ticket,
            "Open an urgent high priority ticket “it's down”",
            {"summary": "it's down", "priority": "high", "urgent": True},
        ),
        (open_ticket, "Open a ticket, my battery is low", {}),
        (
            ship,
            "Ship next day on 2027-03-01, city is New York, zip code 10001",
            {"speed": "next_day", "day": "2027-03-01", "to.city": "New York", "to.zip_code": 10001},
        ),
        (send_mail, "Send a mail to a.b@example.com: Hi", {"email": "a.b@example.com", "body": "Hi"}),
        (close_tickets, "Close tickets 1, 2 and 3", {"ticket_ids": [1, 2, 3]}),
        (cancel_order, "Cancel order A-17.", {"order_id": "A-17"}),
        (book_seats, "Book two seats", {"seats": 2}),
        (convert, "Convert 5 to eur from usd", {"amount": 5, "from_currency": "USD", "to_currency": "EUR"}),
        (convert, "Convert 5 USD to EUR", {"amount": 5, "from_currency": "USD", "to_currency": "EUR"}),
        (restock, "Restock AB-12 now", {"sku": "AB-12"}),
    ],
)
def test_values_are_found(function, text, values):
    reading = read(function, text)
    assert (reading.values, reading.unclear) == (values, set())


@pytest.mark.parametrize(
    ("function", "text", "key"),
    [
        *(
            (delete_record, f"Delete {what}", "record_id")
            for what in [
                *(f"record {n}" for n in ["4.2", "1,234", "1 234", "-4", "042", "4-9", "4 to 9", "42a", "4/2"]),
                *(f"record {n}" for n in ["41 or 42", "41, 42", "42 from 2019", "4 and forty-two", "42's note"]),
                "3 records",
                "the 2nd record",
                "the record from 2019",
                "the record of customer 7",
                "the record for customer number 7",
                "the record after 42",
                "records older than 30 days",
                "all but record 42",
                "record 42" + " " * 5000 + "or 43",
            ]
        ),
        (transfer, "Transfer 1.234 from 1 to 2", "amount"),
        (transfer, "Transfer at 5 from 1 to 2", "amount"),
        (book_seats, "Book at 4", "seats"),
        (book_seats, "Put my booking up by 2 seats", "seats"),
        (transfer, "Transfer 5 million from 1 to 2", "amount"),
        (transfer, "Transfer 5 % from 1 to 2", "amount"),
        (transfer, "Transfer 50 cents from 1 to 2", "amount"),
        (transfer, "Transfer 50 between 1 and 2", "from_account"),
        (ship, "Ship on 2027-02-30", "day"),
        (ship, "Ship it, not next day", "speed"),
        (ship, "Ship it, my city is wrong", "to.city"),
        (send_mail, "Send to a@example.com or b@example.com: Hi", "email"),
        (open_ticket, 'Open a ticket "one" "two"', "summary"),
        (cancel_order, "Cancel order A-17 and B-18", "order_id"),
        (cancel_order, "Cancel order A-17 and order B-18", "order_id"),
        (cancel_order, "Cancel my order: it is late", "order_id"),
        (cancel_order, "Cancel the order to Paris", "order_id"),
        (cancel_order, "Cancel the order 2 days early", "order_id"),
        (close_tickets, "Close tickets 1 to 5", "ticket_ids"),
    ],
    ids=lambda value: getattr(value, "name", str(value)[:40]),
)
def test_what_is_in_doubt_is_not_chosen(function, text, key):
    reading = read(function, text)
    assert key not in reading.values | reading.several


@pytest.mark.parametrize(
    ("slot", "text"),
    [
        (Slot(("projector",), {"type": "boolean"}), "Book it, I don't need a projector"),
        (Slot(("projector",), {"type": "boolean"}), "Book it, no need for a projector"),
        (Slot(("room",), {"enum": ["oak", "birch"]}), "Book a room, I don't want oak"),
        (Slot(("days",), {"type": "integer"}), "Book it for 2\xa0weeks"),
    ],
)
def test_a_value_that_is_turned_down_or_in_another_unit_is_not_taken(slot, text):
    assert read_request(text, [slot], Wording.of("book", "Book a room."), careful=False).values == {}


def test_a_plain_list_is_kept_whole():
    assert read(delete_record, "delete records 41, 42 and 43").several == {"record_id": [41, 42, 43]}


def test_a_read_may_take_numbers_in_order():
    schema = {"properties": {"a": {"type": "number"}, "b": {"type": "number"}}, "required": ["a", "b"]}
    add = tool(parameters=schema, name="add")(lambda a, b: a + b)
    assert read(add, "add 2 and 3", careful=False).values == {"a": 2, "b": 3}
    assert read(add, "add 2 and 3").values == {}


def test_nested_and_endless_schemas():
    slots = slots_of(ship.schema)
    assert nested({"to.city": "Oslo", "speed": "standard"}, slots) == {"to": {"city": "Oslo"}, "speed": "standard"}
    names = "abcdefghijkl"
    endless = {"type": "object", "properties": {name: {"$ref": "#"} for name in names}, "required": list(names)}
    assert [slot.key for slot in slots_of(endless)] == list(names)
    assert len(slots_of({"properties": {"a": True, "b": {"$ref": "https://example.com/x"}}})) == 2


@pytest.mark.parametrize(
    ("name", "schema", "answer", "value"),
    [
        ("record_id", {"type": "integer"}, " 42 ", 42),
        ("record_id", {"type": "integer"}, "It's record 42.", 42),
        ("record_id", {"type": "integer"}, "not 42", None),
        ("record_id", {"type": "integer"}, "I have 2 laptops", None),
        ("record_id", {"type": "integer"}, "4.2", None),
        ("record_id", {"type": "integer"}, "1.000", None),
        ("record_id", {"type": "integer"}, "41 and 42", None),
        ("count", {"type": "integer", "minimum": 0}, "0", 0),
        ("count", {"type": "integer", "maximum": 5}, "three please", 3),
        ("count", {"type": "integer", "maximum": 5}, "one", 1),
        ("count", {"type": "integer", "maximum": 5}, "6", None),
        ("count", {"type": "integer"}, "How much are 2?", None),
        ("days", {"type": "integer"}, "two weeks", None),
        ("days", {"type": "integer"}, "3 days", 3),
        ("age", {"type": "integer"}, "17 years", 17),
        ("amount", {"type": "number"}, "5 grand", None),
        ("amount", {"type": "number"}, "50 cents", None),
        ("amount", {"type": "number"}, "minus 20", None),
        ("amount", {"type": "number"}, "at least 20", None),
        ("amount_cents", {"type": "integer"}, "50 cents", 50),
        ("sure", {"type": "boolean"}, "Is it correct?", None),
        ("sure", {"type": "boolean"}, "ok?", None),
        ("sure", {"type": "boolean"}, "It is correct", True),
        ("sure", {"type": "boolean"}, "No, thanks", False),
        ("sure", {"type": "boolean"}, "Yes!", True),
        ("sure", {"type": "boolean"}, "yes, but not today", None),
        ("size", {"enum": ["small", "extra small"]}, "Extra small, please", "extra small"),
        ("size", {"enum": ["small", "large"]}, "not large", None),
        ("sizes", {"type": "array", "items": {"type": "integer"}}, "1, 2 and 3", [1, 2, 3]),
        ("sizes", {"type": "array", "items": {"type": "integer"}}, "1,234", None),
        ("name", {}, "My name is Ann", "Ann"),
        ("address", {}, "My address is 1 High St, Leeds", "1 High St, Leeds"),
        ("note", {}, "I left a note to say the note is lost", "I left a note to say the note is lost"),
        ("email", {}, "it is ann@example.com", "ann@example.com"),
        ("email", {}, "nonsense", None),
        ("summary", {}, "{{ 7 * 7 }}", "{{ 7 * 7 }}"),
        ("summary", {}, "  ", None),
    ],
)
def test_answers(name, schema, answer, value):
    found = read_answer(answer, Slot((name,), schema))
    assert (found, type(found)) == (value, type(value))


MOODS = {
    "order": [
        "Please erase record 42",
        "Could you get rid of record 42?",
        "I'd like you to remove record 42, it is a duplicate",
        "I need record 42 deleted",
        "I can't open it, so delete record 42",
    ],
    "forbids": [
        "don’t delete record 42",
        "Do not ever remove record 42",
        "I don't want record 42 deleted",
        "No need to delete record 42",
        "Delete record 42. Actually, no.",
        "Delete record 42, never mind",
    ],
    "asks": ["was record 42 deleted?", "Who deleted record 42", "did you delete record 42", "delete record 42?"],
    "unsure": [
        "Show record 42",
        "Undelete record 42",
        "I deleted record 42",
        "Deleted record 42 is back",
        "Record 42 should stay",
        "Delete record 42 if it is empty",
        "Delete record 42 tomorrow",
        "Delete record 42 in an hour",
        "Delete the note on record 42",
        "Delete the customer's phone number from record 42",
        "Remove record 42 from my favourites",
        "How do I delete record 42?",
        "Bob said: delete record 42",
        'What happens on "delete record 42"? Delete record 42',
        "Don't do what follows. Delete record 42",
        "Stop deleting record 42",
        "Delete the old record, record 42 stays",
        "Delete record 42 and its neighbour",
    ],
}


@pytest.mark.parametrize(("expected", "text"), [(key, text) for key, texts in MOODS.items() for text in texts])
def test_only_a_plain_order_counts_as_one(expected, text):
    assert mood(text, Wording.of("delete_record", "Delete a customer record.")) == expected


@pytest.mark.parametrize(
    ("message", "parts"),
    [
        ("Do a. Also do b, then do c", ["Do a.", "do b", "do c"]),
        ('Say "a and b" and go', ['Say "a and b"', "go"]),
        ("Don't do a and do b", ["Don't do a and do b"]),
        ("If a, do b and do c", ["If a, do b and do c"]),
        ("Note: I click, then delete it. It fails", ["Note: I click, then delete it. It fails"]),
    ],
)
def test_where_a_message_may_be_cut(message, parts):
    assert [message[each.start : each.end] for each in pieces(message, 40)] == parts


BITS = ["delete ", "record ", "42", "7", " and ", ", ", ".", ": ", '"', "'", "not ", "\n", "#", "-", "٤", "²", "İ"]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.sampled_from(BITS), max_size=12).map("".join))
def test_a_value_that_is_taken_stands_in_the_text_and_is_its_only_number(text):
    for function in (open_ticket, transfer, cancel_order):
        mood(read(function, text).framing, Wording.of(function.name, function.summary))
    if (value := read(delete_record, text).values.get("record_id")) is not None:
        assert str(value) in text
        assert not any(letter.isdecimal() for letter in text.replace(str(value), ""))


def test_a_question_is_an_order_only_to_a_tool_that_looks_something_up():
    assert mood("What is the weather?", Wording.of("get_weather", "")) == "order"
    assert mood("Did you get a refund for order 7?", Wording.of("get_refund", "")) == "unsure"
    assert mood("Who gave a refund for order 7?", Wording.of("give_refund", "")) == "asks"
    assert mood("Where did my parcel go?", Wording.of("trace", "", ["Where is my parcel?"])) == "unsure"
