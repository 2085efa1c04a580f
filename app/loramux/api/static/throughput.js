// The fleet's rate of tokens, now and over the last minute.

import { byId, setText } from "./dom.js";
import { formatCount, formatRate } from "./format.js";

const WINDOW_MS = 60_000;
const MAX_GAP_MS = 5000; // a longer silence is drawn as a gap, not bridged

let samples = [];

export function showThroughput(status) {
  const now = performance.now();
  samples = samples.filter((sample) => now - sample.at <= WINDOW_MS);
  samples.push({ at: now, rate: status.tokens_per_s });
  const peak = Math.max(...samples.map((sample) => sample.rate));

  setText(byId("rate"), formatRate(status.tokens_per_s));
  setText(byId("peak"), `peak ${formatRate(peak)}`);
  setText(byId("num-requests"), formatCount(status.num_requests));
  setText(byId("num-queued"), formatCount(status.num_queued));
  setText(byId("num-adapters"), formatCount(status.num_adapters));
  const hasTenants = Object.keys(status.tenants).length > 0;
  setText(byId("stored-label"), hasTenants ? "Stored, all tenants" : "Stored adapters");
  draw(now, peak || 1);
}

function draw(now, topRate) {
  const x = (sample) => 100 * (1 - (now - sample.at) / WINDOW_MS);
  const y = (sample) => 100 * (1 - sample.rate / topRate);
  let line = "";
  let area = "";
  for (const run of unbrokenRuns()) {
    const points = run.map((sample) => `${x(sample)} ${y(sample)}`).join("L");
    line += `M${points}h0`; // h0 makes a lone sample a dot
    area += `M${x(run[0])} 100L${points}V100Z`;
  }
  byId("chart-line").setAttribute("d", line);
  byId("chart-area").setAttribute("d", area);
}

function unbrokenRuns() {
  const runs = [];
  samples.forEach((sample, index) => {
    if (index === 0 || sample.at - samples[index - 1].at > MAX_GAP_MS) runs.push([]);
    runs.at(-1).push(sample);
  });
  return runs;
}
