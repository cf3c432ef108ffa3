// One reward that the page sends, and may change. `value` is only ever what Redis has taken.

import { post } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";

const FIRST_RETRY_MS = 500;
const LONGEST_RETRY_MS = 30_000;

export class Rating {
  value = null;
  waiting = null; // a value that lies in a replica's spool, and may yet be refused
  #page;
  #itemOf;
  #detail = null;
  #refusal = null;
  #sending = Promise.resolve();
  #timer = null;
  #isStopped = false;

  /** `itemOf` makes the body of /v1/rewards for a value. */
  constructor(page, itemOf) {
    this.#page = page;
    this.#itemOf = itemOf;
  }

  /** In turn, so that the last press is the last word. */
  set(value) {
    this.#sending = this.#sending.then(() => this.#send(value, FIRST_RETRY_MS));
  }

  /** For `aria-pressed`. */
  pressed(value) {
    return this.waiting === value ? "mixed" : String(this.value === value);
  }

  note() {
    return [
      this.waiting !== null &&
        h("span.note", { role: "status" }, "Not counted yet: it waits on the server until Redis is back."),
      this.#detail && h("span.note", { key: "detail" }, sentence(this.#detail)),
      this.#refusal && h("span.error", { role: "alert" }, sentence(`That did not count: ${this.#refusal}`)),
    ];
  }

  stop() {
    this.#isStopped = true;
    clearTimeout(this.#timer);
  }

  async #send(value, retryMs) {
    try {
      const receipt = await post("v1/rewards", this.#itemOf(value));
      this.#refusal = null;
      this.#detail = receipt.detail;
      this.waiting = receipt.status === "spooled" ? value : null;
      if (this.waiting === null) this.value = value;
    } catch (error) {
      const isFinal = error.status >= 400 && error.status < 500;
      if (isFinal && this.waiting === value) this.waiting = null;
      if (this.waiting !== value) this.#refusal = error.message;
    }
    this.#askAgainIn(retryMs);
    this.#page.draw();
    this.#page.refresh();
  }

  /** A repeat changes nothing, and its receipt tells what became of the one in the spool. */
  #askAgainIn(ms) {
    clearTimeout(this.#timer);
    if (this.waiting === null || this.#isStopped) return;
    const repeat = () =>
      this.waiting !== null && this.#send(this.waiting, Math.min(2 * ms, LONGEST_RETRY_MS));
    this.#timer = setTimeout(() => {
      if (this.#page.isStale) this.#askAgainIn(ms);
      else this.#sending = this.#sending.then(repeat);
    }, ms);
  }
}
