"""The adapter table and the comparison, as adapters come, change and go."""

import shutil
import unicodedata
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.api.echo_engine import EchoEngine
from tests.api.server import Server
from tests.api.status_page.steps import (
    PHONE,
    TENANTS,
    ask,
    scrolls_sideways,
    slots,
    soon,
    upload,
    use_key,
)

STORED = ["a", "b", "c", *(f"customer-{number}" for number in range(120, 128)), "İstanbul"]
DECOMPOSED = unicodedata.normalize("NFD", "Über")


@pytest.fixture(scope="module")
def server(browser, zoo, tmp_path_factory):
    """12 shared names, 3 folders that are not loaded, and one of Alice's; anew for each browser."""
    folder, adapter = tmp_path_factory.mktemp("table"), zoo["rank_3"].adapter
    for name in ("broken", DECOMPOSED, "customer-1  "):
        shutil.copytree(adapter, folder / "adapters" / name)
    (folder / "adapters/broken/adapter_model.safetensors").write_bytes(b"cut")
    settings = {
        "adapters": dict.fromkeys(STORED, adapter),
        "adapter_dirs": [folder / "adapters"],
        "tenants": TENANTS,
    }
    with Server(zoo.base("llama"), folder / "state", EchoEngine, **settings) as server:
        server.http.headers["authorization"] = "Bearer root-key"
        upload(server, "private", zoo["rank_3"], key="alice-key")
        yield server


@pytest.fixture
def page(page, server):
    page.goto(server.url)
    use_key(page, "root-key")
    expect(slots(page, "answers", "name")).to_have_count(4)
    return page


def row(page, name):
    return page.locator(f"tr[data-name='{name}']")


def column(page, name):
    return page.locator(".answer", has=page.get_by_role("heading", name=name, exact=True))


def search(page, text, *found):
    page.get_by_label("Search adapters").fill(text)
    soon(page, partial(expect(slots(page, "adapters", "name")).to_have_text, list(found)))


def test_search_finds_names_as_people_type_them_and_a_tick_adds_one(page):
    search(page, "istanbul", "İstanbul")
    search(page, "über", DECOMPOSED)
    search(page, "customer-123 ", "customer-123")
    page.get_by_role("checkbox", name="customer-123").check()
    expect(slots(page, "answers", "name")).to_have_text(
        ["Base model", DECOMPOSED, "a", "customer-123"]
    )
    expect(page.locator("#compare-note")).to_contain_text("taken the place of")


def test_a_tick_at_the_top_of_a_long_table_says_in_view_what_it_replaced(page):
    page.set_viewport_size({**PHONE, "height": 400})
    row(page, "broken").evaluate("row => row.scrollIntoView()")
    row(page, "broken").get_by_role("checkbox").check()
    expect(page.locator("#compare-note")).to_be_in_viewport(ratio=1)
    expect(page.locator("#pager")).not_to_be_in_viewport()


def test_the_table_has_a_total_and_says_what_it_counts(page):
    expect(page.locator("#adapters-total")).to_contain_text("15 adapters to choose from")
    expect(page.locator("#page-range")).to_have_text("Page 1 of 2")
    expect(page.locator("#throughput .figures")).to_contain_text("Stored, all tenants13")


def test_a_folder_that_failed_says_why_and_spaces_in_a_name_show(page, server):
    expect(row(page, "broken")).to_contain_text("loads on first use")
    refusal = server.http.post("/v1/completions", json={"model": "broken", "prompt": [5]})
    soon(page, partial(expect(row(page, "broken")).to_contain_text, "failed to load"))
    cause = row(page, "broken").locator(".error").text_content()
    assert "adapter_model.safetensors" in cause and cause in refusal.json()["error"]["message"]
    assert row(page, "customer-1  ").locator(".name").text_content() == "“customer-1  ”"


def test_a_swap_shows_on_a_phone_and_a_column_names_its_version(page, server, zoo):
    page.set_viewport_size(PHONE)
    old = upload(server, "a", zoo["rank_3"], key="root-key")
    ask(page, "hello", max_tokens=5)
    expect(column(page, "a").locator("[data-slot=version]")).to_have_text(old)
    new = upload(server, "a", zoo.matching("llama")[0], key="root-key")
    soon(page, expect(row(page, "a").get_by_text(new)).to_be_visible)
    expect(row(page, "a").get_by_text("swapped")).to_be_visible()
    expect(column(page, "a").locator("header")).to_contain_text(f"{old} now {new}")
    assert not scrolls_sideways(page) and not scrolls_sideways(page, "#adapters .scroller")
    box = page.get_by_role("button", name="Remove a").bounding_box()
    assert min(box["width"], box["height"]) >= 44


def test_a_removed_adapters_column_is_marked_whatever_the_table_shows(page, server, zoo):
    search(page, "istanbul", "İstanbul")
    server.http.delete("/v1/adapters/b").raise_for_status()
    try:
        soon(page, partial(expect(column(page, "b")).to_contain_text, "removed"))
    finally:
        upload(server, "b", zoo["rank_3"], key="root-key")
    soon(page, partial(expect(page.locator("#answers")).not_to_contain_text, "removed"))


def test_one_slow_listing_is_said_to_be_so_and_delays_no_other(page, server, zoo):
    held = []
    page.route("**/v1/adapters?*", lambda route: held.append(route), times=1)
    soon(page, partial(expect(page.locator("#adapters-age")).to_contain_text, "listing is slow"))
    page.clock.fast_forward(2000)
    held[0].continue_()
    expect(page.locator("#adapters-age")).to_be_hidden()
    new = upload(server, "customer-120", zoo.matching("llama")[0], key="root-key")
    page.clock.fast_forward(3000)
    expect(row(page, "customer-120")).to_contain_text(new, timeout=15_000)


def test_the_keyboards_focus_is_never_dropped(page, server):
    def press(name):
        button = page.get_by_role("button", name=name, exact=True)
        button.press("Enter")
        return button

    expect(page.get_by_label("Prompt")).to_be_focused()  # where Use key has left it
    page.keyboard.type("hello")
    server.allow_steps(0)
    run = press("Run")
    expect(run).to_be_disabled()
    expect(run).to_be_focused()
    stop = press("Stop")
    expect(stop).to_be_disabled()
    expect(stop).to_be_focused()
    server.allow_steps()
    press("Remove a")
    expect(page.get_by_role("button", name="Remove b", exact=True)).to_be_focused()
    for _ in range(3):
        page.keyboard.press("Enter")
    expect(page.get_by_label("Prompt")).to_be_focused()
    for name in ("Next", "Previous"):
        button = press(name)
        expect(button).to_be_disabled()
        expect(button).to_be_focused()


def test_no_figure_is_rounded_up_to_its_next_unit_and_no_name_is_blank(page):
    shown = page.evaluate(
        """import("./static/format.js").then((format) => [
            ...[1023, 2 ** 20 - 1, 2 ** 30 - 2 ** 16, 2 ** 30 - 2 ** 20].map(format.formatBytes),
            format.formatDuration(999.7),
            ...["   ", "\\u3164", "a b"].map(format.formatName),
        ])"""
    )
    sizes = [size.replace("\xa0", " ") for size in shown[:4]]
    assert sizes == ["1023 B", "1 MiB", "1 GiB", "1023 MiB"]
    assert shown[4:] == ["1.0 s", "“   ”", "“\u3164”", "a b"]
