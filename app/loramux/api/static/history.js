// The dialog with one name's split and its kept versions, and the rollback with its confirmation.

import { getJson, postJson } from "./api.js";
import { byId, fill, isEnabled, setEnabled, setNote, setText, showList } from "./dom.js";
import { formatName, formatSplit, formatTime, formatVersion } from "./format.js";

export class HistoryDialog {
  #onChange;
  #shown = null; // {name, query, mayChange}; answers for any other are dropped
  #adapter = null;
  #chosen = null;

  /** `onChange` is called after a rollback. */
  constructor(onChange) {
    this.#onChange = onChange;
    byId("history-rows").addEventListener("click", ({ target }) => {
      if (target.matches("button")) this.#ask(target.closest("tr").dataset.name);
    });
    byId("confirm-no").addEventListener("click", () => this.#stopAsking());
    byId("confirm-yes").addEventListener("click", ({ target }) => {
      if (isEnabled(target)) this.#rollBack();
    });
    byId("history-close").addEventListener("click", () => byId("history").close());
  }

  /** `tenant` is "" unless an admin is looking at a tenant's own adapter. */
  open(name, tenant, mayChange) {
    const query = tenant ? `?${new URLSearchParams({ tenant })}` : "";
    this.#shown = { name, query, mayChange };
    setText(byId("history-title"), formatName(name) + (tenant && ` of ${tenant}`));
    this.#show({ history: [] }, "Loading…");
    byId("history").showModal();
    this.#call(getJson, "", "The history could not be read.");
  }

  #ask(version) {
    const { name, split } = this.#adapter;
    const ending = split ? " This ends its split." : "";
    this.#chosen = version;
    setText(
      byId("confirm-question"),
      `Send all new requests for ${formatName(name)} to ${formatVersion(version)}?${ending}`,
    );
    setEnabled(byId("confirm-yes"), true);
    byId("confirm").hidden = false;
    byId("confirm-no").focus();
  }

  #stopAsking() {
    byId("confirm").hidden = true;
    byId("history-close").focus();
  }

  /** It names its version, so it does what was confirmed even if the name has moved since. */
  async #rollBack() {
    const version = this.#chosen;
    setEnabled(byId("confirm-yes"), false);
    await this.#call((path) => postJson(path, { version }), "/rollback", "The rollback failed.");
    this.#onChange();
  }

  async #call(send, route, failure) {
    const shown = this.#shown;
    const path = `v1/adapters/${encodeURIComponent(shown.name)}${route}${shown.query}`;
    const adapter = await send(path).catch((error) => ({ failed: error }));
    if (shown !== this.#shown) return;
    if (adapter.failed) this.#show(this.#adapter, `${failure} ${adapter.failed.message}.`);
    else this.#show(adapter, "");
  }

  #show(adapter, note) {
    this.#adapter = adapter;
    this.#stopAsking();
    setNote(byId("history-note"), note);
    setNote(byId("history-split"), formatSplit(adapter.split));
    byId("history-table").hidden = adapter.history.length === 0;
    const items = adapter.history.map((revision) => ({ ...revision, name: revision.version }));
    const roles = { [adapter.version]: "current", [adapter.previous_version]: "previous" };
    showList(byId("history-rows"), "revision-template", items, (row, revision) => {
      const { version, metadata } = revision;
      fill(row, {
        version: formatVersion(version),
        role: roles[version] ?? "",
        time: formatTime(revision.created_at),
        source: revision.source,
        metadata: Object.keys(metadata).length ? JSON.stringify(metadata) : "",
      });
      const button = row.querySelector("button");
      button.hidden = !this.#shown.mayChange || version === adapter.version;
      button.setAttribute("aria-label", `Roll back to ${formatVersion(version)}`);
    });
  }
}
