// Each replica: what its pool holds, and how busy it is.

import { byId, fill, setText, showList, slot } from "./dom.js";
import { countOf, formatBytes, formatCount, formatRate, formatShare } from "./format.js";

const TONES = { serving: "good", stalled: "warn", draining: "warn", lost: "bad" };

export function showReplicas(replicas) {
  byId("no-replicas").hidden = replicas.length > 0;
  showList(byId("replicas"), "replica-template", replicas, showReplica);
}

function showReplica(element, replica) {
  const { adapters, counters } = replica;
  const poolSize = formatBytes(replica.num_pages * replica.page_bytes);
  const state = replica.stalled_s && replica.state !== "lost" ? "stalled" : replica.state;
  fill(element, {
    name: replica.name,
    state,
    hardware: `${replica.device} · ${replica.dtype} · ${poolSize} pool per shard`,
    sequences: `${formatCount(replica.num_running)} / ${formatCount(replica.num_waiting)}`,
    rate: formatRate(replica.tokens_per_s),
    resident: `${formatCount(adapters.pool)} / ${formatCount(adapters.host)}`,
    hits: counters.prompt_tokens
      ? formatShare(counters.cached_prompt_tokens, counters.prompt_tokens)
      : "–",
    drafts: counters.draft_tokens
      ? formatShare(counters.accepted_draft_tokens, counters.draft_tokens)
      : "",
    preemptions: formatCount(counters.preemptions),
  });
  slot(element, "drafting").hidden = !counters.draft_tokens;
  slot(element, "state").dataset.tone = TONES[state];

  for (const [use, numPages] of Object.entries(replica.pages)) {
    const segment = element.querySelector(`.pool [data-use="${use}"]`);
    segment.hidden = numPages === 0;
    segment.style.flexGrow = numPages;
    const [share, amount] = element.querySelectorAll(`.legend [data-use="${use}"] dd`);
    setText(share, formatShare(numPages, replica.num_pages));
    setText(amount, `${countOf(numPages, "page")} · ${formatBytes(numPages * replica.page_bytes)}`);
  }
}
