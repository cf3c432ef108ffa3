// A thumb up and a thumb down for one answer, as its user would send them. Each name has a state of its own.

import { h } from "./dom.js";
import { Rating } from "./rating.js";
import { scaleOf, THUMBS } from "./scale.js";

export const DEFAULT_NAME = "reward";
const THUMB =
  "M2 9h3v9H2zM7 9l3.5-7c1.6 0 2.4 1.2 2.1 2.7L12 8h4.6c1.2 0 2 1 1.7 2.2l-1.4 6.3c-.2.9-.9 1.5-1.8 1.5H7z";

/** The names that `rewards.weights` leaves to people. Null where it has none, so that any name goes. */
export function weightedNames({ reward_names: names, graders }) {
  if (!names.length) return null;
  return names.filter((name) => !Object.hasOwn(graders, name) && name !== "next_message");
}

/** The policy's scale is that of the weighted sum, which says nothing of any one name's. */
export function thumbScale(status) {
  return weightedNames(status) ? THUMBS : scaleOf(status);
}

export class Thumbs {
  #page;
  #target;
  #ratings = new Map(); // by name
  #chosen = null;

  /** `target` names the answer as /v1/rewards does. */
  constructor(page, target) {
    this.#page = page;
    this.#target = target;
  }

  /** `freeName` counts only where the policy weighs no names. */
  view(freeName = DEFAULT_NAME) {
    const names = weightedNames(this.#page.feed.status) ?? [freeName];
    if (!names.length) return h("div.thumbs.note", null, "No thumbs: rewards.weights names only graders.");
    const name = names.includes(this.#chosen) ? this.#chosen : names[0];
    const rating = this.#rating(name);
    return h(
      "div.thumbs",
      null,
      thumb("up", "Good answer", rating.pressed("good"), () => rating.set("good")),
      thumb("down", "Bad answer", rating.pressed("bad"), () => rating.set("bad")),
      names.length > 1 && this.#chooser(names, name),
      rating.note(),
    );
  }

  stop() {
    for (const rating of this.#ratings.values()) rating.stop();
  }

  #rating(name) {
    const itemOf = (end) => ({ ...this.#target, name, value: thumbScale(this.#page.feed.status)[end] });
    if (!this.#ratings.has(name)) this.#ratings.set(name, new Rating(this.#page, itemOf));
    return this.#ratings.get(name);
  }

  #chooser(names, chosen) {
    const onchange = (event) => {
      this.#chosen = event.target.value;
      this.#page.draw();
    };
    const option = (name) => h("option", { key: name, value: name, selected: name === chosen }, name);
    return h("select", { "aria-label": "Reward name", onchange }, names.map(option));
  }
}

function thumb(way, label, pressed, onclick) {
  return h(
    "button.thumb",
    { key: way, class: way, "aria-label": label, "aria-pressed": pressed, onclick },
    h("svg", { viewBox: "0 0 20 20", width: 16, height: 16, "aria-hidden": "true" }, h("path", { d: THUMB })),
  );
}
