"""The routing engine, on the real embedding model. The cases are model-labelled."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from retinue.activities import router as engine
from retinue.activities.embeddings import embed
from retinue.activities.router import Profile, Route, Router
from retinue.activities.spelling import Spelling

AGENTS = {
    "helpdesk": {
        "open_ticket": Profile("Open a support ticket."),
        "remember_device": Profile("Note which device the user has."),
        "sales": Profile(
            "The user asks what a product costs. Quotes prices for hardware.",
            ["How much is a laptop?", "What does a monitor cost?"],
        ),
        "records": Profile(
            "The user wants a customer record deleted. Keeps customer records.",
            ["Delete record 42", "Erase this customer's data"],
        ),
    },
    "sales": {"get_price": Profile("Look up the price of a product.")},
    "records": {"delete_record": Profile("Delete a customer record for good.")},
    "library": {
        "renew_loan": Profile("Extend the loan of a borrowed book."),
        "reserveRoom": Profile("", ["I need a study room for two hours"]),
        "pay_fine": Profile("Pay a fee for a late return."),
    },
    "shop": {
        "cancel_order": Profile("Cancel an order."),
        "cancel_subscription": Profile("Cancel a subscription."),
    },
    "norwegian": {
        "weather": Profile("Været", ["Blir det regn i morgen?", "Hvor varmt er det ute?"]),
        "alarm": Profile("Vekking", ["Vekk meg klokka sju", "Sett på en alarm"]),
        "music": Profile("Musikk", ["Spill litt jazz", "Spill neste sang"]),
    },
}


@pytest.fixture(scope="module")
def routers(tmp_path_factory):
    cache = tmp_path_factory.mktemp("routers")
    return {name: Router.learn(choices, cache) for name, choices in AGENTS.items()}


@pytest.mark.parametrize(
    ("agent", "message", "expected"),
    [
        ("helpdesk", "How much is a laptop?", "sales"),
        ("helpdesk", "What's the price of a monitor", "sales"),
        ("helpdesk", "Delete record 42", "records"),
        ("helpdesk", "Please erase customer record 7", "records"),
        ("helpdesk", "My device is a ThinkPad", "remember_device"),
        ("helpdesk", "Open a ticket: my screen is broken", "open_ticket"),
        ("sales", "How much is a laptop?", "get_price"),
        ("sales", "What does a monitor cost?", "get_price"),
        ("records", "Please erase customer record 7", "delete_record"),
        ("library", "Can I keep this book another week?", "renew_loan"),
        ("library", "Reserve a room for Thursday", "reserveRoom"),
        ("library", "I want to settle my overdue fees", "pay_fine"),
        ("shop", "Cancel order 5512", "cancel_order"),
        ("shop", "End my subscription", "cancel_subscription"),
        ("norwegian", "Ska det regne på lørdag?", "weather"),
        ("norwegian", "vekk mæ klokka seks", "alarm"),
    ],
)
def test_routes_with_few_examples_or_none(routers, agent, message, expected):
    route = routers[agent].route(message)
    assert (route.name, route.rival) == (expected, None)
    assert 0.5 <= route.confidence < 1


@pytest.mark.parametrize("agent", ["helpdesk", "sales", "records", "library", "shop"])
def test_declines_what_nothing_fits(routers, agent):
    for message in ["What is the capital of France?", "hello", "thanks", "Who wrote Hamlet?", "", " ?! "]:
        route = routers[agent].route(message)
        assert route.name is None, message
        assert 0 <= route.confidence < 0.5


def test_names_a_rival_when_two_are_too_close(routers):
    route = routers["shop"].route("I want to cancel")
    assert {route.name, route.rival} == set(AGENTS["shop"])


def test_an_intent_is_more_confident_than_a_fragment(routers):
    route = routers["helpdesk"].route
    assert route("how much is a mouse").confidence > 0.5 > route("a big one").confidence


def test_rank_lists_every_choice_best_first(routers):
    names, scores = zip(*routers["helpdesk"].rank("Erase customer 7"), strict=True)
    assert names[0] == "records"
    assert sorted(names) == sorted(AGENTS["helpdesk"])
    assert list(scores) == sorted(scores, reverse=True)


def test_examples_tell_like_choices_apart(tmp_path):
    things = ["lamp", "fan", "heater", "radio", "oven", "kettle", "printer", "projector"]
    forms = ["turn {} the {}", "switch the {1} {0}", "I want the {1} {0}"]
    choices = {
        name: Profile("Works a switch.", [form.format(state, thing) for form in forms for thing in things])
        for name, state in [("first", "on"), ("second", "off")]
    }
    route = Router.learn(choices, tmp_path).route
    assert route("please turn the television on").name == "first"
    assert route("please turn the television off").name == "second"
    assert route("how tall is the tallest tree").name is None


@pytest.mark.filterwarnings("error")
def test_odd_choices_and_messages(tmp_path):
    nothing = Router.learn({}, tmp_path)
    assert (nothing.route("hello"), nothing.rank("hello")) == (Route(None, 0), [])
    router = Router.learn({"_": Profile("", ["", "🙂"]), "refund": Profile("Refund an order.")}, tmp_path)
    for message in ["", "\0", "退款", "refund \ud83d", "refund " * 5000]:
        assert np.isfinite([score for _, score in router.rank(message)]).all()
    assert router.route("REFUND my order \ud83d").name == "refund"


def test_a_restart_reuses_what_was_learned_until_a_choice_changes(tmp_path, monkeypatch):
    choices, learned, learn = AGENTS["shop"], [], engine._learn
    monkeypatch.setattr(engine, "_learn", lambda choices: learned.append(1) or learn(choices))
    first = Router.learn(choices, tmp_path).rank("stop my order")
    assert Router.learn(dict(reversed(choices.items())), tmp_path).rank("stop my order") == first
    assert len(learned) == 1
    Router.learn(choices | {"cancel_order": Profile("Cancel an order.", ["stop it"])}, tmp_path)
    assert len(learned) == len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("keep", [0, 3, 2000, -10])
def test_a_damaged_cache_file_is_replaced(tmp_path, keep):
    first = Router.learn(AGENTS["sales"], tmp_path).rank("price")
    [file] = tmp_path.iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:keep])
    assert Router.learn(AGENTS["sales"], tmp_path).rank("price") == first
    assert file.stat().st_size == len(whole)


def test_routes_when_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert Router.learn(AGENTS["sales"], tmp_path / "file").route("price of a laptop").name == "get_price"


def test_threads_can_learn_the_same_choices_at_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        ranks = list(pool.map(lambda _: Router.learn(AGENTS["shop"], tmp_path).rank("cancel"), range(4)))
    assert ranks == [ranks[0]] * 4
    assert len(list(tmp_path.iterdir())) == 1


def test_both_ways_to_compare_spelling_agree():
    texts = ["restart nginx", "Restart the NGINX server", "read the logs", "nginx logs", "zzz"]
    index, some = Spelling.index(texts), np.array([0, 1, 3, 4])
    rows = np.array([index.compare(texts[at], len(texts))[some] for at in some])
    np.testing.assert_allclose(index.among(some), rows, atol=1e-5)
    assert rows[0, 1] > 0.4
    assert rows[0, 3] == 0


def test_a_vector_has_unit_length_and_does_not_depend_on_other_texts():
    together = embed(["a long text " * 40, "laptop", ""])
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(together[1], embed(["laptop"])[0], atol=1e-6)


def embed_in_new_process(port, **variables):
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    return subprocess.run(
        [sys.executable, "-c", "from retinue.activities.embeddings import embed; embed(['a'])"],
        env=environment | {"HF_ENDPOINT": f"http://127.0.0.1:{port}"} | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )


def test_a_downloaded_model_needs_no_network():
    embed(["a"])
    with socket.create_server(("127.0.0.1", 0)) as hub:
        assert embed_in_new_process(hub.getsockname()[1]).returncode == 0
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_a_failed_download_says_what_to_do(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        # Offline, because the hub's client would spend half a minute on retries.
        done = embed_in_new_process(refusing.getsockname()[1], HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert "RetinueError: Could not download" in done.stderr
    assert "HF_ENDPOINT" in done.stderr.splitlines()[-1]
