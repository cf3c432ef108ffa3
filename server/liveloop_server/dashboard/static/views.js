// The views that an address can name, and the tabs that lead to them.
//
// A view is a class. One is made for each policy, view and id, and it outlives a change of the query.
//   constructor(page)  `page` has `route`, `feed`, `controls`, `draw()` and `refresh()`
//   view()             describes what to show, from what is held. It may be called before `read`
//   async read()       optional. Called at each poll and each change of the address. A 404 shows "Not found"
//   arrive()           optional. Called once it is first drawn, after a link, Back or Forward led to it
//   stop()             optional. Called when the view is left

import { Compare } from "./compare.js";
import { h } from "./dom.js";
import { Entry } from "./entry.js";
import { Explore } from "./explore.js";
import { address } from "./route.js";
import { Version } from "./version.js";

export const VIEWS = new Map([
  ["", { title: "Overview", tab: "" }], // its panels are in index.html
  ["explore", { title: "Explore", tab: "explore", View: Explore }],
  ["compare", { title: "Compare", tab: "compare", View: Compare }],
  ["inferences", { title: "Inference", tab: "explore", View: Entry, hasId: true }],
  ["versions", { title: "Version", View: Version, hasId: true }],
]);

export function tabs(policy, route) {
  const current = VIEWS.get(route.view)?.tab;
  const tab = ([name, { title }]) =>
    h("a", { key: title, href: address(policy, name), "aria-current": name === current && "page" }, title);
  return [...VIEWS].filter(([, own]) => !own.hasId).map(tab);
}

/** What a policy lacks of what the address names, if that can be told without asking the server. */
export function lacking(route, status) {
  const kind = VIEWS.get(route.view);
  if (!kind || Boolean(kind.hasId) !== Boolean(route.id)) return "the dashboard has no page at this address";
  const isVersion = /^\d+$/.test(route.id) && Number(route.id) <= status.latest_version;
  if (route.view === "versions" && !isVersion)
    return `${status.policy} has no version “${route.id}”. Its newest is ${status.latest_version}`;
  return null;
}
