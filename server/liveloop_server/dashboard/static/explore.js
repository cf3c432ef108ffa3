// The whole log and archive: search it, and page through what is found.

import { h, pill } from "./dom.js";
import { excerpt, mentions } from "./excerpt.js";
import { fatePill, rewardPill } from "./fates.js";
import { FilterForm, filtersOf, isNarrowed } from "./filters.js";
import { count, counted, known, moment, number, sentence } from "./format.js";
import { labelLinks } from "./labels.js";
import { choiceMedia } from "./media.js";
import { PAGE_SIZE, Results } from "./results.js";
import { address, go } from "./route.js";

const PAGE_SIZES = [10, PAGE_SIZE, 50, 100];

export class Explore {
  #page;
  #feed;
  #form;
  #filters = null;
  #results = null;

  constructor(page) {
    this.#page = page;
    this.#feed = page.feed;
    this.#form = new FilterForm((filters) => this.#search(filters), page.draw);
    // Back from an entry, the list is as it was left.
    if (page.feed.results?.openedId) this.#results = page.feed.results;
  }

  view() {
    this.#followAddress();
    const { inferences, isLoading } = this.#results;
    const first = this.#place()?.first;
    const rows = inferences.map((own, at) => this.#row(own, first && first + at));
    const sides = this.#feed.output === "action" ? ["Observation", "Action"] : ["Asked", "Answered"];
    const titles = ["", "Reward", ...sides, "Fate"].map((title) => h("span", null, title));
    return [
      this.#form.view(this.#filters, inferences),
      h(
        "section.results.card",
        { tabindex: -1, "aria-label": "Results", "aria-busy": String(isLoading) },
        this.#heading(first),
        rows.length > 0 && [
          h("div.columns", { "aria-hidden": "true" }, titles),
          h("ol.found", { class: `of-${this.#feed.output}` }, rows),
        ],
        this.#notice(),
        this.#pager(),
      ),
    ];
  }

  arrive() {
    const row = document.querySelector(".found .opened");
    row?.scrollIntoView({ block: "center" });
    row?.querySelector(".question").focus({ preventScroll: true });
    this.#results.openedId = null;
  }

  stop() {
    this.#results?.stop();
  }

  #followAddress() {
    this.#filters = filtersOf(this.#page.route.query);
    const query = this.#queryAt(this.#page.route.query.get("cursor"));
    if (String(query) !== String(this.#results?.query)) this.#load(query);
  }

  #queryAt(cursor) {
    return new URLSearchParams(cursor ? [...this.#filters, ["cursor", cursor]] : this.#filters);
  }

  #load(query) {
    const results = new Results(this.#feed, query);
    this.#results?.stop();
    this.#results = results;
    results.load(() => {
      this.#remember(results);
      this.#page.draw();
    });
  }

  /** A cursor leads only forward, so the way back and the rows' numbers are noted as pages are seen. */
  #remember(results) {
    if (results.isLoading || results.error) return;
    const first = this.#place()?.first;
    const next = { previous: results.query, first: first && first + results.inferences.length };
    if (results.nextCursor) this.#feed.places.set(String(this.#queryAt(results.nextCursor)), next);
    this.#feed.results = results;
  }

  #place() {
    const { query } = this.#results;
    return query.has("cursor") ? this.#feed.places.get(String(query)) : { first: 1 };
  }

  #search(query) {
    if (String(query) !== String(this.#results.query)) return go(this.#address(query));
    this.#load(query);
    this.#page.draw();
  }

  #address(query) {
    return address(this.#feed.name, "explore", "", query);
  }

  #heading(first) {
    const { inferences, isLoading, logged, query, nextCursor } = this.#results;
    const size = inferences.length;
    // A bare count would be read as that of all the matches.
    const isPart = first > 1 || (first && nextCursor);
    const span = isPart
      ? `Inferences ${count(first)} to ${count(first + size - 1)}`
      : counted(size, "inference");
    const isRanked = ["worst", "best"].includes(query.get("sort"));
    const since = this.#feed.status.inferences.logged - logged;
    return h(
      "div.title",
      null,
      h("h2", { "aria-live": "polite" }, isLoading ? "Searching…" : size ? span : "No results"),
      h(
        "div.aside",
        null,
        isRanked && h("span", null, "Answers without a reward are left out."),
        since > 0 && h("span", null, `${count(since)} more logged since.`),
        h("button.small", { onclick: () => this.#search(query) }, "Refresh"),
      ),
    );
  }

  #notice() {
    const { inferences, isLoading, isComplete, error, query } = this.#results;
    if (error) return h("p.empty.error", { role: "alert" }, sentence(`The search failed: ${error.message}`));
    if (isLoading) return !isComplete && h("p.empty", null, "Still searching the archive…");
    if (!isComplete) return h("p.empty", null, "The search has not reached the end. Next goes on with it.");
    if (inferences.length) return null;
    if (query.has("cursor")) return h("p.empty", null, "There are no more.");
    if (isNarrowed(query))
      return h("p.empty", null, "Nothing in the log or the archive matches these filters.");
    return h(
      "p.empty",
      null,
      query.has("sort") ? "Nothing has a reward yet." : "Nothing has been logged yet.",
    );
  }

  #pager() {
    const { nextCursor, isLoading, query } = this.#results;
    const previous = this.#place()?.previous;
    // The keyboard and the window go back to the top of the list.
    const onclick = () => document.querySelector(".results").focus();
    const link = (text, to) => h("a.button", { key: text, href: this.#address(to), onclick }, text);
    const size = Number(query.get("limit")) || PAGE_SIZE;
    const sizes = [...new Set([...PAGE_SIZES, size])];
    const resize = (event) => {
      const filters = new URLSearchParams(this.#filters);
      filters.set("limit", event.target.value);
      this.#search(filters);
    };
    const option = (own) => h("option", { key: own, value: own, selected: own === size }, `${own} a page`);
    return h(
      "nav.pager",
      { "aria-label": "Pages" },
      h("select", { "aria-label": "Page size", onchange: resize }, sizes.map(option)),
      query.has("cursor") && (!previous || previous.has("cursor")) && link("First", this.#filters),
      previous && link("Previous", previous),
      nextCursor && !isLoading && link("Next", this.#queryAt(nextCursor)),
    );
  }

  #row(own, rank) {
    const { name } = this.#feed;
    const sought = this.#filters.get("q");
    const href = address(name, "inferences", own.id);
    const choice = own.choices.find((each) => each.index === own.index) ?? own.choices[0] ?? {};
    const isComparison = own.arm === "compared";
    const reward = isComparison ? null : choice.reward;
    // What was searched for may stand earlier in the conversation than its last question.
    const isEarlier = !mentions(own.question, sought) && mentions(own.input, sought);
    const open = (event) => {
      if (getSelection().isCollapsed && !event.target.closest("a, video")) go(href);
    };
    const said = (title, text) =>
      text && h("p.remark", null, h("span.note", null, title), excerpt(text, sought));
    return h(
      "li",
      { key: own.id, class: own.id === this.#results.openedId && "opened", onclick: open },
      h("span.rank.note", null, rank),
      h("b.reward", { class: !known(reward) && "note" }, number(reward)),
      h("a.question", { href }, excerpt(isEarlier ? own.input : own.question, sought) || "(no prompt)"),
      h(
        "div.answered",
        null,
        choice.media_type
          ? choiceMedia(name, own.id, choice.index)
          : h("p", null, excerpt(choice.text, sought)),
        said("corrected to ", choice.correction),
        said("feedback: ", choice.feedback),
      ),
      h(
        "div.fate",
        null,
        fatePill(name, choice),
        isComparison && rewardPill(own.arm, choice),
        choice.reviewed && pill("reviewed", "accent"),
      ),
      h(
        "p.about.note",
        null,
        h("time.label", null, moment(own.created_ms)),
        h("span.label", null, isComparison ? "from Compare" : origin(own)),
        own.n > 1 && h("span.label", null, `answer ${choice.index + 1} of ${own.n}`),
        labelLinks(name, own, this.#filters),
      ),
    );
  }
}

function origin({ source, policy_version: version }) {
  return source ? "imported" : `v${version}`;
}
