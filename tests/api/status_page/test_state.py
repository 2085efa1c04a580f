"""What the page says of the server and of the key, as both change under it."""

import re
import threading
from functools import partial

import pytest
from playwright.sync_api import expect

from loramux.router import fleet
from tests.api.server import wait_for
from tests.api.status_page.steps import PHONE, TENANTS, ask, skip_to_next_poll, slots, soon, use_key


def state_becomes(page, label):
    soon(page, partial(expect(page.locator("#state")).to_have_text, label))


@pytest.mark.parametrize("ending", ["forgotten", "withdrawn"])
def test_nothing_that_one_key_typed_is_left_for_the_next(page, echo_server, ending):
    with echo_server(tenants=TENANTS) as server:
        page.goto(server.url)
        use_key(page, "alice-key")
        page.get_by_label("Search adapters").fill("alice's search")
        ask(page, "alice's prompt", max_tokens=77)
        expect(slots(page, "answers", "output").first).to_contain_text("alice's prompt")
        if ending == "forgotten":
            page.get_by_role("button", name="Forget key").click()
        else:

            def refuse_alice(route):
                route.continue_(headers={**route.request.headers, "authorization": "Bearer old"})

            page.route("**/v1/status*/**", refuse_alice)
            page.route("**/v1/status", refuse_alice)
            expect(page.locator("#key-error")).to_contain_text("does not know that key")
            page.unroute_all()
        use_key(page, "bob-key")
        expect(slots(page, "adapters", "name")).to_have_count(1)
        page.get_by_label("Prompt").press("Control+z")
        for label, value in {"Prompt": "", "Search adapters": "", "Max tokens": "128"}.items():
            assert page.get_by_label(label).input_value() == value
        assert "alice" not in page.content()


def test_a_tenant_sees_the_bases_name_and_an_outage_without_one_refusal(page, echo_server):
    statuses = set()
    with echo_server(tenants=TENANTS, served_name="acme/base") as server:
        page.goto(server.url)
        expect(page.locator("#state")).to_have_text("Key needed")
        page.on("response", lambda response: statuses.add(response.status))
        use_key(page, "alice-key")
        expect(page.locator("#model")).to_have_text("acme/base")
        server.kill_replica(server.replicas["replica0"])
        server.run(server.router.retire("replica0"))
        state_becomes(page, "Not serving")
        expect(page.locator("#notice")).to_contain_text("it has no replica")
    assert statuses == {200}


@pytest.mark.parametrize(("frozen", "key"), [("process", "root-key"), ("step", "alice-key")])
def test_frozen_engines_are_not_shown_as_serving(page, echo_server, monkeypatch, frozen, key):
    thawed = threading.Event()
    with echo_server(tenants=TENANTS) as server:
        page.goto(server.url)
        use_key(page, key)
        state_becomes(page, "Serving")
        monkeypatch.setattr(fleet, "STALL_S", 0.5)
        replica = server.replicas["replica0"]
        try:
            if frozen == "process":
                replica.reporter._host = None  # its next report raises, so none comes
                wait_for(replica.reporting.done)
                server.router._fleet.members["replica0"].tokens_per_s = 900.0
            else:
                replica.engine.step = lambda: thawed.wait() and []
                ask(page, "hello", max_tokens=5)
            state_becomes(page, "Stalled")
            if key == "root-key":
                expect(page.locator("#rate")).to_have_text("0")
                expect(slots(page, "replicas", "state")).to_have_text("stalled")
        finally:
            thawed.set()
        if frozen == "step":
            state_becomes(page, "Serving")


def test_a_poll_that_hangs_is_not_shown_as_serving(page, echo_server):
    with echo_server() as server:
        page.goto(server.url)
        state_becomes(page, "Serving")
        page.route("**/v1/status", lambda _: None)
        state_becomes(page, "Waiting")


def test_a_warning_stays_in_view_from_the_table(page, echo_server):
    with echo_server() as server:
        page.set_viewport_size(PHONE)
        page.goto(server.url)
        slots(page, "adapters", "name").scroll_into_view_if_needed()
        expect(page.locator("#state")).not_to_be_in_viewport()
        server.kill_replica(server.replicas["replica0"])
        server.run(server.router.retire("replica0"))
        state_becomes(page, "Not serving")
        expect(page.locator("#notice")).to_be_in_viewport(ratio=1)


def test_the_streams_of_two_tabs_hold_up_no_poll(page, echo_server, zoo):
    with echo_server(adapters=dict.fromkeys("abc", zoo["rank_3"].adapter)) as server:
        server.allow_steps(0)
        tabs = [page, page.context.new_page()]
        for tab in tabs:
            tab.goto(server.url)
            expect(slots(tab, "answers", "name")).to_have_count(4)
            ask(tab, "hello", max_tokens=50)
        wait_for(lambda: server.status()["num_requests"] >= 6)
        for tab in tabs:
            skip_to_next_poll(tab)
            expect(tab.locator("#num-requests")).to_have_text(re.compile("^[68]$"))  # Firefox: 8
            expect(tab.locator("#state")).to_have_text("Serving")
        server.allow_steps()
        for tab in tabs:
            expect(slots(tab, "answers", "output")).to_contain_text(["hello"] * 4)


def test_a_stream_gets_through_a_proxy_that_wants_its_cookie(page, echo_server):
    def proxy(route):
        if "cookie" in route.request.all_headers():
            route.continue_()
        else:
            refused.append(route.fulfill(status=403, body="Sign in"))

    refused = []
    with echo_server() as server:
        page.context.add_cookies([{"name": "session", "value": "1", "url": server.url}])
        page.route("**/v1/chat/completions", proxy)
        page.goto(server.url)
        ask(page, "hello", max_tokens=50)
        expect(slots(page, "answers", "output")).to_contain_text(["hello"] * 2)
    assert len(refused) == 2
