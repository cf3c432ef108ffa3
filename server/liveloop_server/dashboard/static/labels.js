// What a request said of itself: its task, user, episode and metadata, each with the filter that finds its like.

import { h } from "./dom.js";
import { address } from "./route.js";

const NAMES = { task: "task", user: "user", episode_id: "episode" };
const MAX_IN_A_ROW = 6; // the inference's own page has them all

export function labelsOf(inference) {
  return [...fixedLabels(inference), ...callersLabels(inference)];
}

export function fixedLabels(inference) {
  return Object.entries(NAMES)
    .filter(([field]) => inference[field])
    .map(([field, name]) => ({ name, text: inference[field], filter: [field, inference[field]] }));
}

export function callersLabels(inference) {
  return Object.entries(inference.metadata ?? {}).map(([name, value]) => {
    const text = typeof value === "string" ? value : JSON.stringify(value);
    return { name, text, filter: ["metadata", `${name}=${text}`] };
  });
}

/** A link to the inferences that match `filters`, and this filter too. */
export function filterLink(policy, [name, value], text, filters, tabindex) {
  const query = new URLSearchParams(filters);
  if (name !== "metadata") query.set(name, value);
  else if (!query.has(name, value)) query.append(name, value);
  return h("a", { href: address(policy, "explore", "", query), tabindex }, h("bdi", null, text));
}

/** Tab passes over them, or a list would take five presses a row. The inference's own page has the same links. */
export function labelLinks(policy, inference, filters) {
  return labelsOf(inference)
    .slice(0, MAX_IN_A_ROW)
    .map(({ name, text, filter }) =>
      h(
        "span.label",
        null,
        h("span.isolated", null, name),
        " ",
        filterLink(policy, filter, text, filters, -1),
      ),
    );
}
