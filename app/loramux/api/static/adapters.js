// The adapter table. The server searches and pages, so the browser holds one page of any number.

import { showAdapter } from "./adapter_row.js";
import { getJson } from "./api.js";
import { byId, isEnabled, keepingFocus, setEnabled, setNote, setText, showList } from "./dom.js";
import { countOf, formatCount, formatName } from "./format.js";
import { HistoryDialog } from "./history.js";

const PAGE_SIZE = 10;
const TYPING_PAUSE_MS = 200;
const REFRESH_MS = 3000;
const LATE_MS = 2000; // a listing that takes longer marks the table as out of date

const list = (search, after, limit, tenant = "") =>
  getJson(`v1/adapters?${new URLSearchParams({ search, after, limit, ...(tenant && { tenant }) })}`);

export class AdapterTable {
  #comparison;
  #isAdmin = false;
  #tenant = ""; // whose adapters the rows are, if an admin has chosen one
  #search = "";
  #cursors = []; // the last name of each earlier page
  #adapters = [];
  #latestLoad = null; // answers to earlier ones are dropped
  #dueAt = 0;
  #listedAt = null;
  #following = null; // one at a time, and never holding up the table

  constructor(comparison) {
    this.#comparison = comparison;
    comparison.addEventListener("change", () => {
      this.#showRows();
      setNote(byId("compare-note"), "");
    });
    byId("adapter-rows").addEventListener("change", ({ target }) => {
      const { name } = target.closest("tr").dataset;
      const replaced = target.checked ? comparison.add(name) : comparison.remove(name);
      if (!replaced) return;
      const note = `${formatName(name)} has taken the place of ${formatName(replaced)} in Compare.`;
      setNote(byId("compare-note"), note);
    });
    const history = new HistoryDialog(() => this.#load(this.#search, this.#cursors));
    byId("adapter-rows").addEventListener("click", ({ target }) => {
      if (!target.matches("button")) return;
      const { name, shared } = this.#adapters.find((each) => each.name === target.closest("tr").dataset.name);
      history.open(name, shared ? "" : this.#tenant, this.#isAdmin || !shared);
    });
    byId("tenant").addEventListener("change", () => this.#load(byId("search").value, []));
    let typing;
    byId("search").addEventListener("input", () => {
      clearTimeout(typing);
      typing = setTimeout(() => this.#load(byId("search").value, []), TYPING_PAUSE_MS);
    });
    byId("previous").addEventListener("click", ({ target }) => {
      if (isEnabled(target)) this.#load(this.#search, this.#cursors.slice(0, -1));
    });
    byId("next").addEventListener("click", ({ target }) => {
      if (isEnabled(target)) this.#load(this.#search, [...this.#cursors, this.#adapters.at(-1).name]);
    });
  }

  /** `tenants` are those whose adapters this key may look at. */
  refreshIfDue(isAdmin, tenants) {
    this.#isAdmin = isAdmin;
    const choices = [{ name: "" }, ...tenants.toSorted().map((name) => ({ name }))];
    showList(byId("tenant"), "tenant-template", choices, (option, { name }) => {
      option.value = name;
      setText(option, name ? `As ${name} sees them` : "Shared");
    });
    byId("tenant").hidden = tenants.length === 0;
    if (performance.now() < this.#dueAt) return;
    const search = byId("search").value;
    this.#load(search, search === this.#search ? this.#cursors : []);
  }

  async #load(search, cursors) {
    const load = (this.#latestLoad = Symbol());
    const isLatest = () => load === this.#latestLoad;
    this.#dueAt = Infinity;
    const late = setTimeout(() => isLatest() && this.#showAge("The listing is slow."), LATE_MS);
    const tenant = byId("tenant").value;
    const page = await list(search, cursors.at(-1) ?? "", PAGE_SIZE, tenant).catch((error) => ({ error }));
    clearTimeout(late);
    if (!isLatest()) return;
    if (page.error) {
      this.#showAge(`The adapters could not be listed. ${page.error.message}.`);
    } else if (page.data.length === 0 && cursors.length > 0) {
      return this.#load(search, cursors.slice(0, -1)); // this page's adapters have been removed
    } else {
      if (tenant !== this.#tenant) byId("adapter-rows").replaceChildren(); // no row has been swapped
      this.#tenant = tenant;
      keepingFocus(byId("search"), () => this.#show(search, cursors, page));
      const usable = tenant ? [] : page.data;
      this.#comparison.suggest(usable.filter((each) => !each.error).map((each) => each.name));
      this.#following ??= this.#followCompared(usable, !search && page.total === usable.length)
        .finally(() => (this.#following = null));
    }
    this.#dueAt = performance.now() + REFRESH_MS;
  }

  /** Tell each compared adapter's column whether it has been swapped or removed. */
  async #followCompared(shown, showsAll) {
    for (const name of this.#comparison.adapters) {
      const find = (adapters) => adapters.find((adapter) => adapter.name === name);
      // A search, because asking for one adapter by its name would load a folder of that name.
      const page =
        showsAll || find(shown)
          ? { data: shown }
          : await list(name, [...name].slice(0, -1).join(""), PAGE_SIZE).catch(() => null);
      const isKnown = page && (find(page.data) || !page.has_more || page.data.at(-1).name > name);
      if (isKnown) this.#comparison.follow(name, find(page.data) ?? null);
    }
  }

  #show(search, cursors, { data, total, has_more: hasMore }) {
    [this.#search, this.#cursors, this.#adapters] = [search, cursors, data];
    this.#listedAt = new Date();
    this.#showAge("");
    this.#showRows();
    const whyEmpty = search.trim()
      ? `No adapter's name contains “${search}”.`
      : "No adapters yet. Add one with: loramux adapters add NAME SOURCE";
    setNote(byId("adapters-note"), data.length ? "" : whyEmpty);
    const scope = search.trim() ? "found" : "to choose from, stored or in folders";
    setText(byId("adapters-total"), `${countOf(total, "adapter")} ${scope}`);
    byId("pager").hidden = !hasMore && cursors.length === 0;
    setEnabled(byId("previous"), cursors.length > 0);
    setEnabled(byId("next"), hasMore);
    const pageNumber = cursors.length + 1;
    const numPages = Math.max(Math.ceil(total / PAGE_SIZE), pageNumber + hasMore);
    setText(byId("page-range"), `Page ${formatCount(pageNumber)} of ${formatCount(numPages)}`);
  }

  /** `cause` says why the table may be out of date, and is "" when it is not. */
  #showAge(cause) {
    const age = this.#listedAt ? ` The table is from ${this.#listedAt.toLocaleTimeString()}.` : "";
    setNote(byId("adapters-age"), cause && cause + age);
    byId("adapters").classList.toggle("stale", Boolean(cause));
  }

  #showRows() {
    showList(byId("adapter-rows"), "adapter-template", this.#adapters, (row, adapter) => {
      showAdapter(row, adapter);
      // Compare runs under the admin's own key, which reaches no tenant's adapter.
      const isUsable = !this.#tenant || adapter.shared;
      row.querySelector("input").disabled = !isUsable;
      row.querySelector("input").checked = isUsable && this.#comparison.has(adapter.name);
    });
  }
}
