"""History, splits, usage and the rollback on the status page."""

from playwright.sync_api import expect

from tests.api.status_page.steps import PHONE, TAG, scrolls_sideways, slots, use_key
from tests.operations.shop import Shop


def test_an_admin_sees_a_tenants_canary_and_usage_and_rolls_it_back(page, tmp_path):
    with Shop(tmp_path) as shop:
        name = f"{TAG}/a?b"
        old, new = (shop.add("alice", name, n, metadata=f'{{"note": "{TAG}"}}') for n in (1, 2))
        shop.ask("alice", name), shop.ask("bob", max_tokens=1)
        shop.split("alice", name, {f"{name}@{new}": 9, "base": 1}).raise_for_status()
        page.goto(shop.url)
        use_key(page, "root-key")
        expect(slots(page, "usage-rows", "label")).to_have_text([name, "base", "Total of all 2"])
        expect(slots(page, "usage-rows", "completion_tokens")).to_have_text(["2", "1", "3"])
        page.get_by_label("Grouping").select_option("tenant")
        expect(slots(page, "usage-rows", "label")).to_have_text(["alice", "bob", "Total of all 2"])
        page.get_by_label("Period").select_option("last-month")
        expect(page.locator("#usage-note")).to_have_text("Nothing in this period.")

        page.get_by_label("Whose adapters").select_option("alice")
        expect(slots(page, "adapters", "split")).to_have_text(
            f"90% to {name}@{new[:8]}, 10% to base"
        )
        page.get_by_role("button", name="History of").click()
        expect(slots(page, "history", "version")).to_have_text([new[:8], old[:8]])
        expect(slots(page, "history", "metadata").first).to_contain_text(TAG)
        page.set_viewport_size(PHONE)
        assert not scrolls_sideways(page) and not scrolls_sideways(page, "#history-table")

        for answer in ("Cancel", "Confirm"):
            page.get_by_role("button", name=f"Roll back to {old[:8]}").click()
            expect(page.get_by_role("alertdialog")).to_contain_text("This ends its split")
            assert shop.get("alice", "GET /v1/adapters")["data"][0]["split"]
            page.get_by_role("button", name=answer).click()
        expect(slots(page, "history", "role")).to_have_text(["", "current"])
        expect(slots(page, "adapters", "version")).to_have_text(old[:8])
        assert shop.version_of("alice", name) == old

        shop.get("alice", "DELETE /v1/adapters/" + name.replace("?", "%3F"))
        page.get_by_role("button", name=f"Roll back to {new[:8]}").click()
        page.get_by_role("button", name="Confirm").click()
        expect(page.locator("#history-note")).to_contain_text("The rollback failed. No adapter")


def test_a_tenant_sees_its_own_usage_and_cannot_roll_back_what_is_shared(page, tmp_path):
    with Shop(tmp_path) as shop:
        shop.add("root", "common", 1), shop.add("root", "common", 2), shop.add("alice", "hers", 3)
        shop.ask("alice", "hers"), shop.ask("bob", "common")
        page.goto(shop.url)
        use_key(page, "bob-key")
        expect(slots(page, "usage-rows", "label")).to_have_text(["common"])
        page.get_by_role("button", name="History of common").click()
        expect(slots(page, "history", "role")).to_have_text(["current", "previous"])
        expect(page.get_by_role("button", name="Roll back")).to_have_count(0)
        assert "alice" not in page.content() and "hers" not in page.content()
