// The search form. The address holds what is applied, under the API's own names; the form holds what is typed.

import { h } from "./dom.js";
import { FATES } from "./fates.js";
import { words } from "./format.js";
import { labelsOf } from "./labels.js";

const TITLES = {
  q: "Text",
  task: "Task",
  user: "User",
  episode_id: "Episode",
  version: "Made by version",
  trained_into: "Trained into version",
  fate: "Fate",
  min_reward: "Reward at least",
  max_reward: "Reward at most",
  since_ms: "Since",
  until_ms: "Until",
  metadata: "Metadata",
};
const SORTS = { "": "Newest first", worst: "Worst first", best: "Best first" };
const TIMES = ["since_ms", "until_ms"];
const MINUTE_MS = 60_000;

/** What of an address's query says which inferences to list, and how. */
export function filtersOf(query) {
  const isKept = ([name, value]) =>
    value && (Object.hasOwn(TITLES, name) || ["sort", "limit"].includes(name));
  return new URLSearchParams([...query].filter(isKept));
}

export function isNarrowed(filters) {
  return [...filters.keys()].some((name) => Object.hasOwn(TITLES, name));
}

export class FilterForm {
  #apply;
  #draw;
  #applied = null;
  #typed = new Map(); // by field, where it was changed since
  #isUnfolded = false; // on a phone, where the fields would fill the screen

  constructor(apply, draw) {
    this.#apply = apply;
    this.#draw = draw;
  }

  /** `inferences` are those on show, whose labels are suggested. */
  view(filters, inferences) {
    if (String(filters) !== String(this.#applied)) this.#typed.clear();
    this.#applied = filters;
    const submit = (event) => {
      event.preventDefault();
      this.#submit();
    };
    const toggle = () => {
      this.#isUnfolded = !this.#isUnfolded;
      this.#draw();
    };
    const search = { type: "search", maxlength: 256, placeholder: "Search prompts and answers" };
    return h(
      "form.filters.card",
      { role: "search", onsubmit: submit },
      h(
        "div.search",
        null,
        this.#input("q", { ...search, "aria-label": "Search text" }),
        this.#select("sort", SORTS, { "aria-label": "Order" }),
        h(
          "button.fold",
          { type: "button", "aria-expanded": String(this.#isUnfolded), onclick: toggle },
          "Filters",
        ),
        h("button.primary", null, "Search"),
      ),
      h("div.fields", { class: this.#isUnfolded && "unfolded" }, this.#fields(inferences.flatMap(labelsOf))),
      this.#chips(),
    );
  }

  #fields(labels) {
    const field = (name, control) => h("label", { key: name, class: `of-${name}` }, TITLES[name], control);
    const input = (name, attributes) => field(name, this.#input(name, attributes));
    const suggested = (name, attributes) => {
      const seen = new Set(labels.filter((own) => own.filter[0] === name).map((own) => own.filter[1]));
      const options = [...seen].map((value) => h("option", { value }));
      return [
        input(name, { list: `seen-${name}`, ...attributes }),
        h("datalist", { id: `seen-${name}` }, options),
      ];
    };
    const fates = Object.fromEntries([...FATES.keys()].map((fate) => [fate, words(fate)]));
    return [
      suggested("task"),
      suggested("user"),
      input("version", { type: "number", min: 0 }),
      field("fate", this.#select("fate", { "": "any", ...fates })),
      input("min_reward", { type: "number", step: "any" }),
      input("max_reward", { type: "number", step: "any" }),
      TIMES.map((name) => input(name, { type: "datetime-local" })),
      suggested("metadata", { placeholder: "key=value", pattern: "[^=]+=.*", title: "key=value" }),
    ];
  }

  #input(name, attributes) {
    const oninput = (event) => {
      this.#typed.set(name, event.target.value);
      this.#draw();
    };
    return h("input", {
      key: name,
      name,
      value: this.#value(name),
      autocomplete: "off",
      oninput,
      ...attributes,
    });
  }

  #select(name, options, attributes) {
    const chosen = this.#value(name).replace(/^newest$/, "");
    const onchange = (event) => {
      this.#typed.set(name, event.target.value);
      event.target.form.requestSubmit();
    };
    const listed = Object.hasOwn(options, chosen) ? options : { ...options, [chosen]: chosen };
    const option = ([value, text]) => h("option", { key: value, value, selected: value === chosen }, text);
    return h("select", { key: name, name, onchange, ...attributes }, Object.entries(listed).map(option));
  }

  #value(name) {
    if (this.#typed.has(name)) return this.#typed.get(name);
    // The metadata field adds one more pair to those that are applied.
    return name === "metadata" ? "" : asTyped(name, this.#applied.get(name) ?? "");
  }

  #submit() {
    const filters = new URLSearchParams(this.#applied);
    for (const [name, text] of this.#typed) {
      if (name !== "metadata")
        filters.set(name, text && TIMES.includes(name) ? new Date(text).getTime() : text);
      else if (!filters.has(name, text)) filters.append(name, text);
    }
    this.#typed.delete("metadata");
    this.#apply(filtersOf(filters));
  }

  #chips() {
    const pairs = [...this.#applied].filter(([name]) => Object.hasOwn(TITLES, name));
    const remove = (removed) => (event) => {
      const filters = new URLSearchParams(this.#applied);
      for (const [name, value] of removed) filters.delete(name, value);
      event.target.closest("form").querySelector(".primary").focus(); // as this button is about to go
      this.#apply(filters);
    };
    const chip = ([name, value]) => {
      const text = `${TITLES[name]}: ${TIMES.includes(name) ? asTyped(name, value).replace("T", " ") : value}`;
      const attributes = { type: "button", "aria-label": `Remove ${text}`, onclick: remove([[name, value]]) };
      return h("button.chip", { key: text, ...attributes }, h("bdi", null, text), "×");
    };
    const clear = h("button.small", { type: "button", onclick: remove(pairs) }, "Clear all");
    return pairs.length > 0 && h("div.chips", null, pairs.map(chip), clear);
  }
}

/** A time is typed in the browser's zone, to the minute. */
function asTyped(name, value) {
  if (!value || !TIMES.includes(name)) return value;
  const time = new Date(Number(value));
  return new Date(time - time.getTimezoneOffset() * MINUTE_MS).toJSON()?.slice(0, 16) ?? "";
}
