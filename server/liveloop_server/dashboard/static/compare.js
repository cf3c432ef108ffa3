// #POLICY/compare?a=0&b=N&inference=ID: one prompt, typed or logged, put to two versions.

import { get, inferencePath, policyPath, post } from "./api.js";
import { conversation } from "./conversation.js";
import { h, heading } from "./dom.js";
import { asDataUrl, inFormsWords } from "./files.js";
import { sentence } from "./format.js";
import { sendOnEnter } from "./keyboard.js";
import { obstacleToComparing, Pair, versionName } from "./pair.js";
import { address, go } from "./route.js";

const ONLY_BASE =
  "There is only the base model so far. Once feedback has made a version, compare the two here.";

export class Compare {
  #page;
  #query = null; // that is shown
  #wasAsked = false; // under that query
  #entry = null; // the logged inference, if the address names one
  #asking = null; // aborts the comparison that is under way
  #pair = null;
  #error = null;

  constructor(page) {
    this.#page = page;
  }

  async read() {
    const { route, feed } = this.#page;
    this.#followAddress();
    const query = this.#query;
    const id = route.query.get("inference");
    if (!id || !feed.output || this.#obstacle) return;
    const entry = this.#entry ?? (await get(inferencePath(id, "", { policy: feed.name })));
    if (query !== this.#query) return;
    this.#entry = entry;
    if (!this.#wasAsked && !this.#mistake) this.#ask(document.querySelector("form.asking")?.elements);
  }

  view() {
    this.#followAddress();
    const { output } = this.#page.feed;
    if (!output) return null;
    if (this.#obstacle) return h("section.card", null, h("p.empty", null, this.#obstacle));
    return [this.#form(output === "text"), this.#pair?.view() ?? this.#placeholder()];
  }

  stop() {
    this.#query = null;
    this.#clear();
  }

  /** At once, since a poll that came later would abort what the operator has asked meanwhile. */
  #followAddress() {
    const { query } = this.#page.route;
    if (String(query) === this.#query) return;
    this.#query = String(query);
    this.#wasAsked = false;
    this.#clear();
    if (query.get("inference") !== this.#entry?.id) this.#entry = null;
  }

  get #obstacle() {
    const { feed } = this.#page;
    return obstacleToComparing(feed) ?? (feed.status.latest_version ? null : ONLY_BASE);
  }

  /** While the base model is live, the newest version stands in for the live one. */
  get #versions() {
    const { query } = this.#page.route;
    const { released_version: live, latest_version: latest } = this.#page.feed.status;
    return { a: Number(query.get("a") ?? 0), b: Number(query.get("b") ?? (live || latest)) };
  }

  /** What is wrong with the versions, as far as the page can tell. */
  get #mistake() {
    const { name, status, versions } = this.#page.feed;
    for (const [side, version] of Object.entries(this.#versions)) {
      if (!Number.isInteger(version) || version < 0 || version > status.latest_version)
        return `${name} has no version “${this.#page.route.query.get(side)}”: choose another`;
      if (versions.find((row) => row.version === version)?.stored === false)
        return `version ${version} is no longer stored, so it cannot answer: choose another`;
    }
    return this.#versions.a === this.#versions.b ? "choose two different versions" : null;
  }

  #clear() {
    this.#asking?.abort();
    this.#pair?.stop();
    this.#asking = this.#pair = this.#error = null;
  }

  #form(isText) {
    const isLogged = Boolean(this.#page.route.query.get("inference"));
    const isLoading = isLogged && !this.#entry;
    const onsubmit = (event) => {
      event.preventDefault();
      if (this.#asking) this.#clear();
      else if (!this.#mistake && !isLoading) this.#ask(event.target.elements);
      this.#page.draw();
    };
    const problem = this.#mistake ?? this.#error;
    return h(
      "form.card.asking",
      { onsubmit, "aria-label": "Compare two versions" },
      isLogged ? this.#logged() : [heading("Compare two versions"), promptField(Boolean(this.#asking))],
      h(
        "div.contestants",
        null,
        this.#chooser("a", "First version"),
        h("span.note", null, "against"),
        this.#chooser("b", "Second version"),
        h("button.primary", null, this.#asking ? "Stop" : "Compare"),
      ),
      options(isText, isLogged),
      problem && h("p.error", { role: "alert" }, sentence(problem)),
    );
  }

  #logged() {
    const { name } = this.#page.feed;
    if (!this.#entry) return h("p.note", null, "Loading…");
    return [
      conversation(name, this.#entry),
      h(
        "div.links",
        null,
        h("a", { href: address(name, "inferences", this.#entry.id) }, "Open this inference"),
        h("a", { href: address(name, "compare", "", this.#versions) }, "Type a prompt instead"),
      ),
    ];
  }

  #chooser(side, label) {
    const { name, status, versions } = this.#page.feed;
    const chosen = this.#versions[side];
    const onchange = (event) => {
      const inference = this.#page.route.query.get("inference");
      go(address(name, "compare", "", { ...this.#versions, [side]: event.target.value, inference }), {
        replace: true,
      });
    };
    const option = (version) => {
      const isLive = version === status.released_version && !this.#page.isStale;
      const isGone = versions.find((row) => row.version === version)?.stored === false;
      const text = versionName(version) + (isLive ? " (live)" : "") + (isGone ? " (no longer stored)" : "");
      return h(
        "option",
        { key: version, value: version, selected: version === chosen, disabled: isGone },
        text,
      );
    };
    const numbers = new Set([0, status.released_version, ...versions.map((row) => row.version)]);
    if (Number.isInteger(chosen)) numbers.add(chosen);
    const newestFirst = [...numbers].sort((one, other) => other - one);
    return h(`select.side-${side}`, { "aria-label": label, onchange }, newestFirst.map(option));
  }

  #placeholder() {
    const hint = "Both versions get the same prompt and the same seed, so what differs is what was learned.";
    return h("section.card", null, h("p.empty", { role: "status" }, this.#asking ? "Asking both…" : hint));
  }

  /** The form keeps what was typed, whatever comes of it. */
  async #ask(fields = {}) {
    this.#clear();
    const asking = new AbortController();
    this.#asking = asking;
    this.#wasAsked = true;
    const image = fields.image?.files[0];
    try {
      const body = {
        ...this.#versions,
        ...(this.#entry
          ? { inference_id: this.#entry.id }
          : { prompt: fields.prompt.value, system: fields.system?.value || null }),
        // An empty field is NaN, which JSON writes as null.
        seed: fields.seed?.valueAsNumber,
        temperature: fields.temperature?.valueAsNumber,
        max_tokens: fields.tokens?.valueAsNumber,
        input_reference: image && (await asDataUrl(image)),
      };
      const reply = await post(policyPath(this.#page.feed.name, "compare"), body, asking.signal);
      this.#pair = new Pair(this.#page, reply);
    } catch (error) {
      if (asking.signal.aborted) return;
      this.#error = inFormsWords(error.message);
    }
    this.#asking = null;
    this.#page.draw();
  }
}

function promptField(isBusy) {
  const names = { name: "prompt", placeholder: "Prompt", "aria-label": "Prompt" };
  return h("textarea", { ...names, rows: 2, dir: "auto", onkeydown: sendOnEnter(isBusy) });
}

function options(isText, isLogged) {
  const numeric = (label, name, limits) =>
    h("label", { key: name }, label, h("input", { name, type: "number", ...limits }));
  const image = { name: "image", type: "file", accept: "image/png,image/jpeg,image/webp" };
  return h(
    "details",
    { key: "options" },
    h("summary", null, isText && !isLogged ? "System prompt and options" : "Options"),
    isText &&
      !isLogged &&
      h("label", null, "System prompt", h("textarea", { name: "system", rows: 2, dir: "auto" })),
    h(
      "div.settings",
      null,
      numeric("Seed", "seed", { min: 0, placeholder: isLogged && !isText ? "its own" : "random" }),
      isText
        ? [
            numeric("Temperature", "temperature", { min: 0, step: "any", placeholder: 0 }),
            numeric("Most tokens", "tokens", { min: 1, placeholder: 256 }),
          ]
        : h("label", null, "Image to start from", h("input", image)),
    ),
  );
}
