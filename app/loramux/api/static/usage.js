// The usage table: a period's sums, by adapter, tenant or day.

import { getJson } from "./api.js";
import { byId, fill, setNote, setText, showList } from "./dom.js";
import { formatCount, formatName } from "./format.js";

const REFRESH_MS = 60_000;
const MOST_ROWS = 10;
const COUNTS = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"];

const countTokens = (row) => row.prompt_tokens + row.completion_tokens;

function findDays(period) {
  const now = new Date();
  const [year, month, day] = [now.getUTCFullYear(), now.getUTCMonth(), now.getUTCDate()];
  const days = {
    today: [[month, day], [month, day]],
    month: [[month, 1], [month + 1, 0]],
    "last-month": [[month - 1, 1], [month, 0]],
  }[period];
  const [start, end] = days.map((each) => new Date(Date.UTC(year, ...each)).toISOString().slice(0, 10));
  return { start, end };
}

export class UsageTable {
  #latestLoad = null; // answers to earlier ones are dropped
  #dueAt = 0;
  #isAdmin = false;

  constructor() {
    for (const id of ["usage-period", "usage-group"]) {
      byId(id).addEventListener("change", () => this.#load());
    }
  }

  refreshIfDue(isAdmin) {
    this.#isAdmin = isAdmin;
    if (performance.now() >= this.#dueAt) this.#load();
  }

  async #load() {
    const load = (this.#latestLoad = Symbol());
    const group = byId("usage-group").value;
    // Two tenants' adapters of one name are not the same adapter.
    const groups = group === "adapter" && this.#isAdmin ? "tenant,adapter" : group;
    const query = new URLSearchParams({ ...findDays(byId("usage-period").value), group_by: groups });
    this.#dueAt = Infinity;
    const { data = [], error } = await getJson(`v1/usage?${query}`).catch((error) => ({ error }));
    if (load !== this.#latestLoad) return;
    this.#dueAt = performance.now() + REFRESH_MS;
    this.#show(group, data);
    const whyEmpty = error ? `Usage could not be read. ${error.message}.` : "Nothing in this period.";
    setNote(byId("usage-note"), data.length ? "" : whyEmpty);
  }

  #show(group, data) {
    const byDay = group === "day";
    const sorted = byDay ? data.toReversed() : data.toSorted((a, b) => countTokens(b) - countTokens(a));
    const rows = (byDay ? sorted : sorted.slice(0, MOST_ROWS)).map((row) => ({
      ...row,
      name: JSON.stringify([row.day, row.tenant, row.adapter]),
      label: row[group],
      owner: group === "adapter" ? row.tenant : null,
    }));
    if (data.length > 1) {
      const sums = COUNTS.map((name) => [name, data.reduce((sum, row) => sum + row[name], 0)]);
      const label = `Total of all ${formatCount(data.length)}`;
      rows.push({ ...Object.fromEntries(sums), name: "total", label });
    }
    setText(byId("usage-heading"), group[0].toUpperCase() + group.slice(1));
    byId("usage-table").hidden = rows.length === 0;
    showList(byId("usage-rows"), "usage-template", rows, (element, row) => {
      const counts = Object.fromEntries(COUNTS.map((name) => [name, formatCount(row[name])]));
      fill(element, { ...counts, label: formatName(row.label), owner: row.owner ?? "" });
    });
  }
}
