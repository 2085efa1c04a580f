import os
import shutil

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from tests.api.echo_engine import EchoEngine
from tests.api.server import Server
from tests.api.status_page.steps import TAG

OFFLINE_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
OFFLINE_FIREFOX = {"network.dns.disabled": True, "network.proxy.type": 0, "network.trr.mode": 5}

expect.set_options(timeout=30_000)


def launch_firefox(playwright, path):
    """This channel drives a stock Firefox, but a new Playwright may want a nightly one."""
    firefox = playwright.firefox.launch(
        executable_path=path, channel="moz-firefox", firefox_user_prefs=OFFLINE_FIREFOX
    )
    try:
        firefox.new_context().close()
    except Error as error:
        if "unknown command" not in error.message:
            raise
        pytest.skip("this Playwright cannot drive this Firefox; see docs/contributing.md")
    return firefox


# Not for the whole run: Playwright keeps an event loop on this thread, which breaks asyncio.run.
@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def browser(request):
    names = (request.param, f"{request.param}-browser", f"{request.param}-esr")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip(f"needs {request.param} on PATH")
    with sync_playwright() as playwright:
        if request.param == "firefox":
            yield launch_firefox(playwright, path)
        else:
            is_root = os.geteuid() == 0  # Chromium's sandbox refuses to run as root
            yield playwright.chromium.launch(
                executable_path=path, args=OFFLINE_CHROMIUM, chromium_sandbox=not is_root
            )


@pytest.fixture
def page(browser):
    """Fails a test in which a script throws, a dialog opens or the page's policy is broken."""
    faults = []

    def note_refusal(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    page = browser.new_context().new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", note_refusal)
    page.clock.install()
    yield page
    page.context.close()
    assert not faults


@pytest.fixture
def echo_server(zoo, tmp_path):
    def make(**settings):
        settings = {"adapters": {TAG: zoo["rank_3"].adapter}} | settings
        return Server(zoo.base("llama"), tmp_path / "state", EchoEngine, **settings)

    return make
