// The recent answers that changed most between a version and an earlier one. Each opens in Compare.

import { policyPath, post } from "./api.js";
import { h, heading, meter } from "./dom.js";
import { excerpt } from "./excerpt.js";
import { counted, number, percent, sentence } from "./format.js";
import { obstacleToComparing, versionName } from "./pair.js";
import { address } from "./route.js";

const LISTED = 10;
const NOT_STORED = "Its weights are no longer stored, so it cannot answer.";
const MEASURES = {
  logprob: "by how much each token's log-probability moved, on average",
  pixels: "by how much their pixels differ when both versions make them again",
};

export class Changes {
  #page;
  #version;
  #against = null;
  #asking = null;
  #reply = null;
  #error = null;

  constructor(page, version) {
    this.#page = page;
    this.#version = version;
  }

  async measure(against) {
    this.stop();
    const asking = new AbortController();
    this.#asking = asking;
    this.#against = against;
    this.#reply = this.#error = null;
    this.#page.draw();
    try {
      const body = { a: against, b: this.#version };
      this.#reply = await post(policyPath(this.#page.feed.name, "changes"), body, asking.signal);
    } catch (error) {
      if (asking.signal.aborted) return;
      this.#error = error.message;
    }
    this.#asking = null;
    this.#page.draw();
  }

  view(row) {
    const button = (against) =>
      h(
        "button.small",
        {
          key: against,
          "aria-pressed": String(against === this.#against),
          onclick: () => this.measure(against),
        },
        against ? `Since version ${against}` : "Since the base model",
      );
    const obstacle = obstacleToComparing(this.#page.feed) ?? (row.standing === "not_stored" && NOT_STORED);
    return h(
      "section.card.changed",
      { "aria-label": "What changed most" },
      heading("What changed most", !obstacle && [...new Set([row.parent, 0])].map(button)),
      obstacle ? h("p.empty", null, obstacle) : this.#findings(),
    );
  }

  stop() {
    this.#asking?.abort();
  }

  #findings() {
    const empty = (text) => h("p.empty", { role: "status" }, text);
    if (this.#error) return empty(sentence(`This cannot be measured: ${this.#error}`));
    if (this.#asking) return empty("Measuring, whenever no request needs the model…");
    if (!this.#reply)
      return empty("Choose what to measure against. Both versions then make recent prompts again.");
    const { inferences, measure, measured, cut_short: isCutShort } = this.#reply;
    if (!measured)
      return empty(isCutShort ? "The model had no time to spare." : "No recent answer can be measured.");
    const ranked = `${counted(measured, "recent answer")}, ranked ${MEASURES[measure]}.`;
    return [
      h("p.note", null, ranked, isCutShort && " There was no time for more."),
      h(
        "ol.examples",
        null,
        inferences.slice(0, LISTED).map((own) => this.#item(own, inferences[0].change)),
      ),
    ];
  }

  #item({ id, prompt, answer, change, gain }, largest) {
    const { a, b } = this.#reply;
    const href = address(this.#page.feed.name, "compare", "", { a, b, inference: id });
    const way = gain && (gain > 0 ? "likelier" : "less likely");
    const title = `Compare with ${versionName(a).toLowerCase()}`;
    return h(
      "li",
      { key: id },
      h(
        "div.grow",
        null,
        h("a", { href, title, dir: "auto" }, excerpt(prompt) || "(no prompt)"),
        answer && h("p.note", { dir: "auto" }, excerpt(answer)),
      ),
      h(
        "div.amount",
        null,
        h("span", null, h("b", null, gain === null ? percent(change) : number(change, 2)), " ", way || ""),
        meter(change / largest, "accent"),
      ),
    );
  }
}
