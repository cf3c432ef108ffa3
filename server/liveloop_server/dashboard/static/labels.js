// What a request said of itself: its task, user, episode and metadata, each with the filter that finds its like.

import { h } from "./dom.js";
import { address } from "./route.js";

const NAMES = { task: "task", user: "user", episode_id: "episode" };
const MAX_IN_A_ROW = 6; // the inference's own page has them all

export function labelsOf(inference) {
  const fixed = Object.entries(NAMES)
    .filter(([field]) => inference[field])
    .map(([field, name]) => ({ name, text: inference[field], filter: [field, inference[field]] }));
  const callers = Object.entries(inference.metadata ?? {}).map(([name, value]) => {
    const text = typeof value === "string" ? value : JSON.stringify(value);
    return { name, text, filter: ["metadata", `${name}=${text}`] };
  });
  return [...fixed, ...callers];
}

/** A link to the inferences that match `filters`, and this filter too. */
export function filterLink(policy, [name, value], text, filters) {
  const query = new URLSearchParams(filters);
  if (name !== "metadata") query.set(name, value);
  else if (!query.has(name, value)) query.append(name, value);
  return h("a", { href: address(policy, "explore", "", query) }, h("bdi", null, text));
}

export function labelLinks(policy, inference, filters) {
  return labelsOf(inference)
    .slice(0, MAX_IN_A_ROW)
    .map(({ name, text, filter }) =>
      h("span.label", null, `${name} `, filterLink(policy, filter, text, filters)),
    );
}
