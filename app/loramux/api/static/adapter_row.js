// One row of the adapter table. A folder that has not been used yet has a name and nothing else.

import { fill, slot } from "./dom.js";
import { countOf, formatBytes, formatName, formatSplit, formatVersion } from "./format.js";

export function showAdapter(row, adapter) {
  const { summary, version } = adapter;
  const shownVersion = slot(row, "version").title;
  if (shownVersion && version && shownVersion !== version) {
    fill(row, { swapped: `swapped ${new Date().toLocaleTimeString()}` });
  }
  fill(row, {
    name: formatName(adapter.name),
    pinned: adapter.pinned ? "pinned" : "",
    private: adapter.shared ? "" : "private",
    error: adapter.error ?? "",
    split: formatSplit(adapter.split),
    version: version ? formatVersion(version) : adapter.split ? "split" : "–",
    ranks: summary?.lora_ranks.join(", ") || "–",
    targets: summary ? describeTargets(summary) : "–",
    size: summary ? formatBytes(summary.file_bytes) : "–",
    resident: describeResidency(adapter),
  });
  // Asking for the history of a folder that nobody has used would load it.
  row.querySelector("button").hidden = !version && !adapter.split;
  row.querySelector("button").setAttribute("aria-label", `History of ${adapter.name}`);
  slot(row, "name").title = adapter.source ?? "";
  slot(row, "version").title = version ?? "";
}

function describeTargets({ targets, features }) {
  const modules = targets.map((target) => target.replace(/_proj$/, "")).join(", ");
  return [modules, ...features].filter(Boolean).join(" + ");
}

function describeResidency({ version, split, error, resident }) {
  if (split) return "–";
  if (!version) return error ? "failed to load" : "loads on first use";
  if (!resident) return "–"; // not told of a private adapter
  const tiers = Object.values(resident);
  const places = Object.entries({ pool: "pool", host: "host memory" }).flatMap(([tier, label]) => {
    const count = tiers.filter((each) => each === tier).length;
    return count ? [`${label} of ${countOf(count, "replica")}`] : [];
  });
  return places.join(", ") || "store only";
}
