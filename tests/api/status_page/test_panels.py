"""The page at `/`, in a real browser, against the whole server."""

import re

import pytest
from playwright.sync_api import expect

from tests.api.server import Server, wait_for
from tests.api.status_page.steps import (
    TAG,
    TENANTS,
    ask,
    scrolls_sideways,
    skip_to_next_poll,
    slots,
    upload,
    use_key,
)

NUMBERED = [f"team/{number:02} & co+#" for number in range(12)]


@pytest.fixture(scope="module")
def open_server(browser, zoo, tmp_path_factory):
    """A real engine. The adapters that sort first have different weights."""
    first, second = (entry.adapter for entry in zoo.matching("llama")[:2])
    adapters = {TAG: zoo["rank_3"].adapter, "one": first, "other": second}
    adapters |= dict.fromkeys(NUMBERED, first)
    with Server(zoo.base("llama"), tmp_path_factory.mktemp("state"), adapters=adapters) as server:
        yield server


@pytest.fixture
def server(open_server):
    yield open_server
    open_server.allow_steps()
    open_server.wait_until_idle()


def test_each_column_streams_the_answer_of_its_own_model(page, server):
    models = ["base", TAG, "one", "other"]
    messages = [{"role": "user", "content": "Why do cats purr?"}]
    chat = server.client.chat.completions.create
    replies = [chat(model=each, messages=messages, temperature=0, max_tokens=12) for each in models]
    expected = [reply.choices[0].message.content for reply in replies]
    assert len(set(expected)) == len(models)

    page.goto(server.url)
    expect(slots(page, "answers", "name")).to_have_text(["Base model", *models[1:]])
    server.allow_steps(0)
    ask(page, messages[0]["content"], max_tokens=12)
    wait_for(lambda: server.status()["replicas"][0]["num_waiting"] == len(models))
    server.allow_steps(6)
    outputs = slots(page, "answers", "output")
    expect(outputs.first).not_to_be_empty()
    for part, whole in zip(outputs.all_text_contents(), expected, strict=True):
        assert whole.startswith(part) and part != whole

    server.allow_steps()
    counts = [re.compile(f"^{reply.usage.completion_tokens} tokens") for reply in replies]
    expect(slots(page, "answers", "summary")).to_have_text(counts)
    assert outputs.all_text_contents() == expected


def test_pool_is_drawn_as_the_server_counts_it_and_stop_frees_it(page, server):
    for model in (TAG, "one", "other"):
        server.client.completions.create(model=model, prompt=[50] * 300, max_tokens=1)
    page.goto(server.url)
    server.allow_steps(0)
    ask(page, "held", max_tokens=8)
    wait_for(lambda: server.status()["replicas"][0]["num_waiting"] == 4)
    server.allow_steps(2)
    engine = server.replicas["replica0"].engine
    wait_for(lambda: engine.steps_left == 0)
    wait_for(lambda: server.status()["replicas"][0]["pages"]["kv"] == engine.status().kv_pages)
    replica = server.status()["replicas"][0]
    assert len(set(replica["pages"].values()) - {0}) == 4

    skip_to_next_poll(page)
    for use, count in replica["pages"].items():
        legend = page.locator(f".legend [data-use={use}] dd.muted")
        expect(legend).to_have_text(re.compile(f"^{count:,} page"))
    bar_width = page.locator(".pool").bounding_box()["width"]
    for use, count in replica["pages"].items():
        width = page.locator(f".pool [data-use={use}]").bounding_box()["width"]
        assert width == pytest.approx(bar_width * count / replica["num_pages"], abs=4)

    page.get_by_role("button", name="Stop").click()
    expect(slots(page, "answers", "summary")).to_have_text(["Stopped"] * 4)
    server.wait_until_idle()  # the engine takes no steps, so only an abort gets it there


def test_throughput_follows_the_server(page, server):
    status = server.status()
    page.route("**/v1/status", lambda route: route.fulfill(json=status))
    status["tokens_per_s"] = 12345.6
    page.goto(server.url)
    expect(page.locator("#rate")).to_have_text("12,346")
    status["tokens_per_s"] = 2.5
    skip_to_next_poll(page)
    expect(page.locator("#rate")).to_have_text("2.5")
    expect(page.locator("#peak")).to_have_text("peak 12,346")


def test_table_pages_and_searches_all_names(page, server):
    page.goto(server.url)
    names, everything = slots(page, "adapters", "name"), [TAG, "one", "other", *NUMBERED]
    expect(names).to_have_text(everything[:10])
    expect(slots(page, "adapters", "ranks").first).to_have_text("3")
    page.get_by_role("button", name="Next").click()
    expect(names).to_have_text(everything[10:])
    expect(page.get_by_role("button", name="Next")).to_be_disabled()
    page.get_by_role("button", name="Previous").click()
    expect(names).to_have_text(everything[:10])

    page.get_by_label("Search adapters").fill("11 & CO+#")
    expect(names).to_have_text([NUMBERED[11]])
    expect(page.locator("#adapters-total")).to_have_text("1 adapter found")

    page.get_by_label("Search adapters").fill("<b>")
    expect(page.locator("#adapters-note")).to_contain_text("contains “<b>”")
    expect(names).to_have_count(0)


def test_names_output_and_errors_stay_text(page, echo_server):
    markup = f"{TAG}<script>alert(2)</script> &amp;\n  **é🙂**"
    with echo_server(served_name=f"base{TAG}") as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text(f"base{TAG}")
        expect(slots(page, "adapters", "name")).to_have_text([TAG])
        page.get_by_label("Chat template").uncheck()
        ask(page, markup, max_tokens=200)
        expect(slots(page, "answers", "summary")).to_contain_text(["tokens"] * 2)
        assert slots(page, "answers", "output").all_text_contents() == [markup] * 2

        server.http.delete(f"/v1/adapters/{TAG}").raise_for_status()
        ask(page, markup, max_tokens=200)
        expect(slots(page, "answers", "error").last).to_contain_text(f"'{TAG}' does not exist")
        expect(page.locator("body img, body script")).to_have_count(1)  # the logo

        page.set_viewport_size({"width": 320, "height": 600})
        assert not scrolls_sideways(page)


def test_key_is_asked_for_and_decides_what_is_shown(page, echo_server, zoo):
    with echo_server(tenants=TENANTS) as server:
        upload(server, "secret", zoo["rank_3"], key="alice-key")
        page.goto(server.url)
        use_key(page, "ключ")
        expect(page.locator("#key-error")).to_contain_text("HTTP cannot carry")
        use_key(page, "wrong")
        expect(page.locator("#key-error")).to_contain_text("does not know that key")

        use_key(page, "alice-key")
        expect(slots(page, "adapters", "name")).to_have_text([TAG, "secret"])
        expect(page.locator("#notice")).to_contain_text("need an admin key")
        expect(page.locator("#fleet")).to_be_hidden()
        ask(page, "hello", max_tokens=50)
        expect(slots(page, "answers", "output")).to_contain_text(["hello"] * 3)

        page.get_by_role("button", name="Forget key").click()
        use_key(page, "root-key")
        expect(slots(page, "adapters", "name")).to_have_text([TAG])
        for panel in ("#adapters", "#compare"):  # an admin does see it in the usage
            assert "secret" not in page.locator(panel).inner_html()
        page.reload()
        expect(slots(page, "replicas", "name")).to_have_text(list(server.replicas))


def test_page_says_when_the_server_stops_serving_and_when_it_is_gone(page, echo_server):
    with echo_server() as server:
        page.goto(server.url)
        state = page.locator("#state")
        expect(state).to_have_text("Serving")
        server.kill_replica(server.replicas["replica0"])
        server.kill_router()
        skip_to_next_poll(page)
        expect(state).to_have_text("Unavailable")
        server.start_router()
        skip_to_next_poll(page)
        expect(state).to_have_text("Not serving")
        server.add_replica()
        skip_to_next_poll(page)
        expect(state).to_have_text("Serving")
        expect(page.locator("#notice")).to_be_hidden()
    skip_to_next_poll(page)
    expect(page.locator("#notice")).to_contain_text("The server is unreachable")
    ask(page, "hello", max_tokens=5)
    expect(slots(page, "answers", "error")).to_have_text(["The connection failed"] * 2)


@pytest.mark.parametrize(
    ("ending", "message"),
    [("", "closed before the answer ended"), ('data: {"error":{"message":"Lost"}}\n\n', "Lost")],
)
def test_broken_stream_keeps_its_text_and_does_not_pass_for_whole(page, server, ending, message):
    body = 'data: {"choices":[{"delta":{"content":"Half"}}]}\n\n' + ending
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    page.goto(server.url)
    ask(page, "hello", max_tokens=5)
    expect(slots(page, "answers", "error").first).to_contain_text(message)
    expect(slots(page, "answers", "output").first).to_have_text("Half")


@pytest.mark.parametrize("path", ["/", "/static/main.js"])
def test_a_browser_asks_again_before_it_reuses_the_pages_files(server, path):
    assert server.http.get(path).headers["cache-control"] == "no-cache"
