// One column of the comparison: a model, and its answer as it streams.

import { streamEvents } from "./api.js";
import { clone, fill, slot } from "./dom.js";
import { countOf, formatDuration, formatName, formatVersion } from "./format.js";

export class Answer {
  element = clone("answer-template");
  #model;
  #running = null;
  #answeredBy = null; // the version that wrote the text
  #listed; // the adapter as last listed; null once it is removed

  /** `model` is an adapter's name, or null for the base model. */
  constructor(model, onRemove) {
    this.#model = model;
    const name = model === null ? "Base model" : formatName(model);
    fill(this.element, { name });
    slot(this.element, "name").classList.toggle("muted", model === null);
    const remove = this.element.querySelector(".remove");
    remove.setAttribute("aria-label", `Remove ${name}`);
    remove.addEventListener("click", onRemove);
  }

  /** Resolves when the answer has ended, failed or been stopped. */
  async run(path, request) {
    this.#running = new AbortController();
    const { signal } = this.#running;
    fill(this.element, { output: "", error: "", summary: "Waiting for the first token" });
    this.#answeredBy = null;
    this.#showVersion();
    this.element.setAttribute("aria-busy", "true");
    try {
      fill(this.element, { summary: await this.#stream(path, request, signal) });
    } catch (error) {
      const ending = signal.aborted ? { summary: "Stopped" } : { summary: "Failed", error: error.message };
      fill(this.element, ending);
    } finally {
      this.element.setAttribute("aria-busy", "false");
    }
  }

  stop() {
    this.#running?.abort();
  }

  /** `adapter` is this model's entry in the latest listing, or null if it has none. */
  follow(adapter) {
    this.#listed = adapter;
    this.#showVersion();
  }

  #showVersion() {
    const [answered, current] = [this.#answeredBy, this.#listed?.version];
    let change = this.#listed === null ? "removed" : "";
    if (answered && current && answered !== current) change = `now ${formatVersion(current)}`;
    fill(this.element, { version: answered ? formatVersion(answered) : "", change });
    slot(this.element, "version").title = answered ? `Answered by version ${answered}` : "";
  }

  async #stream(path, request, signal) {
    const body = {
      ...request,
      model: this.#model,
      stream: true,
      stream_options: { include_usage: true },
    };
    const output = slot(this.element, "output").appendChild(new Text());
    const startedAt = performance.now();
    let firstToken, finishReason, usage;
    for await (const event of streamEvents(path, body, signal)) {
      usage = event.usage ?? usage;
      if (event.adapter_version && !this.#answeredBy) {
        this.#answeredBy = event.adapter_version;
        this.follow(undefined); // the answer is newer than the listing
      }
      for (const choice of event.choices) {
        firstToken ??= formatDuration(performance.now() - startedAt);
        finishReason = choice.finish_reason;
        output.appendData(choice.text ?? choice.delta.content ?? "");
        fill(this.element, { summary: `First token in ${firstToken}` });
      }
    }
    const limit = finishReason === "length" ? " (limit)" : "";
    const total = formatDuration(performance.now() - startedAt);
    return `${countOf(usage.completion_tokens, "token")}${limit} in ${total} · first in ${firstToken}`;
  }
}
