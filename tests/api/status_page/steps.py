"""What the status page's tests do over and over."""

TAG = "<img src=x onerror=alert(1)>"
TENANTS = {
    "root": {"keys": ["root-key"], "admin": True},
    "alice": {"keys": ["alice-key"]},
    "bob": {"keys": ["bob-key"]},
}
PHONE = {"width": 360, "height": 640}


def upload(server, name, entry, key="none"):
    """Register or swap `name`, and return its version as the page shortens it."""
    files = [("files", (file.name, file.read_bytes())) for file in entry.adapter.iterdir()]
    headers = {"authorization": f"Bearer {key}"}
    response = server.http.post("/v1/adapters", data={"name": name}, files=files, headers=headers)
    return response.raise_for_status().json()["version"][:8]


def slots(page, panel, name):
    return page.locator(f"#{panel} [data-slot={name}]")


def ask(page, prompt, max_tokens):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Max tokens").press("ControlOrMeta+a")  # in Firefox, `fill` would append
    page.keyboard.type(str(max_tokens))
    page.get_by_role("button", name="Run").click()


def skip_to_next_poll(page):
    page.clock.fast_forward(1000)


def use_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def soon(page, assertion):
    """Run the page's clock on, a poll at a time, until `assertion(timeout=...)` holds."""
    for _ in range(100):
        skip_to_next_poll(page)
        try:
            return assertion(timeout=200)
        except AssertionError as error:
            failure = error
    raise failure


def scrolls_sideways(page, selector="html"):
    return page.locator(selector).evaluate("each => each.scrollWidth > each.clientWidth")
