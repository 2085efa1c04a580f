// One prompt, streamed through several models side by side.

import { Answer } from "./answer.js";
import { byId, isEnabled, keepingFocus, setEnabled } from "./dom.js";

const MAX_MODELS = 4;
const BASE = null;

/** Fires `change` when a model is added or removed. */
export class Comparison extends EventTarget {
  #answers = new Map(); // by model, oldest first
  #suggested = null; // the models that the page chose, once it has
  #isRunning = false;

  constructor() {
    super();
    const form = byId("compare-form");
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#run();
    });
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    });
    byId("stop").addEventListener("click", () => this.#answers.forEach((answer) => answer.stop()));
    byId("with-base").addEventListener("change", ({ target }) => {
      if (target.checked) this.add(BASE);
      else this.remove(BASE);
    });
    this.#showControls();
  }

  /** The adapters' names, without the base model. */
  get adapters() {
    return [...this.#answers.keys()].filter((model) => model !== BASE);
  }

  has(model) {
    return this.#answers.has(model);
  }

  /**
   * If all places are taken, the last adapter that the page chose gives way, or else the oldest.
   * Returns its name.
   */
  add(model) {
    this.#suggested ??= new Set();
    let replaced;
    if (this.#answers.size === MAX_MODELS) {
      replaced = this.adapters.findLast((name) => this.#suggested.has(name)) ?? this.adapters[0];
      this.remove(replaced);
    }
    const answer = new Answer(model, () => this.remove(model));
    this.#answers.set(model, answer);
    byId("answers").append(answer.element);
    this.#showChange();
    return replaced;
  }

  remove(model) {
    const answer = this.#answers.get(model);
    const neighbour = answer.element.nextElementSibling ?? answer.element.previousElementSibling;
    answer.stop();
    keepingFocus(neighbour?.querySelector(".remove") ?? byId("prompt"), () => answer.element.remove());
    this.#answers.delete(model);
    this.#suggested.delete(model);
    this.#showChange();
  }

  /** Begin with the base model and the first of `names`, unless a choice has been made. */
  suggest(names) {
    if (this.#suggested) return;
    this.#suggested = new Set([BASE, ...names].slice(0, MAX_MODELS));
    for (const model of this.#suggested) this.add(model);
  }

  /** Tell the column of `name` how the server now lists it: null if not at all. */
  follow(name, adapter) {
    this.#answers.get(name)?.follow(adapter);
  }

  async #run() {
    if (!isEnabled(byId("run"))) return;
    const prompt = byId("prompt").value;
    const [path, input] = byId("as-chat").checked
      ? ["v1/chat/completions", { messages: [{ role: "user", content: prompt }] }]
      : ["v1/completions", { prompt }];
    const request = {
      ...input,
      temperature: byId("temperature").valueAsNumber,
      max_tokens: byId("max-tokens").valueAsNumber,
    };
    this.#isRunning = true;
    this.#showControls();
    await Promise.all([...this.#answers.values()].map((answer) => answer.run(path, request)));
    this.#isRunning = false;
    this.#showControls();
  }

  #showChange() {
    this.#showControls();
    this.dispatchEvent(new Event("change"));
  }

  #showControls() {
    byId("with-base").checked = this.has(BASE);
    byId("no-answers").hidden = this.#answers.size > 0;
    setEnabled(byId("run"), !this.#isRunning && this.#answers.size > 0);
    setEnabled(byId("stop"), this.#isRunning);
  }
}
