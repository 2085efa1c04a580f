// Polls the server, and shows the panels that its answer allows.

import { AdapterTable } from "./adapters.js";
import { getJson, hasKey, setKey } from "./api.js";
import { Comparison } from "./compare.js";
import { byId, keepingFocus, setNote, setText } from "./dom.js";
import { startAfresh, watchKeyForm } from "./key.js";
import { showReplicas } from "./replicas.js";
import { showThroughput } from "./throughput.js";
import { UsageTable } from "./usage.js";

const POLL_MS = 1000;
const LATE_MS = 3000; // a poll that takes longer marks the page as out of date
const PANELS = ["key-form", "fleet", "compare", "adapters", "usage"];

const table = new AdapterTable(new Comparison());
const usage = new UsageTable();
let latestPolling = null; // a new key ends the polling under the old one
let isAdmin = false;
let heardAt = null;

async function pollForever() {
  const polling = (latestPolling = Symbol());
  while (polling === latestPolling) {
    if (!document.hidden) {
      const late = setTimeout(showTrouble, LATE_MS, "Waiting", "warn", "The server is slow to answer.");
      const reading = await read().catch((error) => ({ error }));
      clearTimeout(late);
      if (polling !== latestPolling) return;
      if (reading.error?.status === 401) return askForKey();
      if (reading.error) showError(reading.error);
      else show(reading);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** The whole status for an admin, and its summary for any other key. */
async function read() {
  if (!isAdmin) {
    const summary = await getJson("v1/status/summary");
    isAdmin = summary.admin;
    if (!isAdmin) return summary;
  }
  const status = await getJson("v1/status");
  const stalls = status.replicas.filter(isServing).map((replica) => replica.stalled_s);
  return { ...status, stalled_s: stalls.length ? Math.min(...stalls) : 0 };
}

const isServing = (replica) => replica.state === "serving";

function show(status) {
  heardAt = new Date();
  document.body.classList.remove("stale");
  setText(byId("model"), status.model);
  document.title = `${status.model} · loramux`;
  showPanels("compare", "adapters", "usage", ...(isAdmin ? ["fleet"] : []));
  table.refreshIfDue(isAdmin, Object.keys(status.tenants ?? {}));
  usage.refreshIfDue(isAdmin);
  if (isAdmin) {
    showThroughput(status);
    showReplicas(status.replicas);
  }
  if (!status.serving) {
    let cause = "it has no replica, or is shutting down";
    if (isAdmin) cause = status.replicas.some(isServing) ? "it is shutting down" : "it has no replica";
    showState("Not serving", "warn", `The server answers, but serves no new requests: ${cause}.`);
  } else if (status.sleeping) {
    showState("Asleep", "warn", "The model has given its memory back, and refuses requests until it is woken.");
  } else if (status.paused) {
    showState("Paused", "warn", "New requests wait until the server is resumed.");
  } else if (status.stalled_s) {
    showState("Stalled", "warn", "No replica has ended a step for some seconds. Requests are waiting.");
  } else {
    showState("Serving", "good", isAdmin ? "" : "Replicas and throughput need an admin key.");
  }
}

function showError({ status, message }) {
  isAdmin = false; // the server may come back with other tenants
  if ([0, 502, 504].includes(status)) {
    showTrouble("Unreachable", "bad", `The server is unreachable. ${message}.`);
  } else if (status === 503) {
    showTrouble("Unavailable", "bad", `The server serves no new requests. ${message}.`);
  } else {
    showTrouble("Unavailable", "bad", `The server cannot give its status. ${message}.`);
  }
}

function showTrouble(label, tone, cause) {
  document.body.classList.add("stale");
  const age = heardAt ? ` What you see is from ${heardAt.toLocaleTimeString()}.` : "";
  showState(label, tone, `${cause}${age} This page keeps trying.`);
}

function askForKey() {
  if (heardAt) return startAfresh(); // the key has been withdrawn since the page was filled
  setText(byId("key-error"), hasKey() ? "The server does not know that key." : "");
  setKey("");
  document.body.classList.remove("stale");
  showPanels("key-form");
  showState("Key needed", "warn");
  byId("key").focus();
}

function showPanels(...ids) {
  keepingFocus(byId("prompt"), () => {
    for (const id of PANELS) byId(id).hidden = !ids.includes(id);
  });
}

function showState(label, tone, notice = "") {
  setText(byId("state"), label);
  byId("state").dataset.tone = tone;
  setNote(byId("notice"), notice);
  byId("notice").dataset.tone = tone === "good" ? "" : tone;
  byId("forget-key").hidden = !hasKey();
}

watchKeyForm(pollForever);
pollForever();
