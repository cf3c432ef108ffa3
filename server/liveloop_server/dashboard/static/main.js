// The page: it polls the admin API, and draws the view that the address names from what it has.

import { get, key } from "./api.js";
import { ledger, replicas, states, summary } from "./books.js";
import { Controls } from "./controls.js";
import { h, holdsSelection, render } from "./dom.js";
import { Feed } from "./feed.js";
import { clock, sentence } from "./format.js";
import { reward, updates } from "./learning.js";
import { Playground } from "./playground.js";
import { recent } from "./recent.js";
import { decisions, versions } from "./records.js";
import { address, currentRoute, go } from "./route.js";
import { holdback, trial } from "./trials.js";
import { verdict } from "./verdict.js";
import { lacking, tabs, VIEWS } from "./views.js";

const POLL_MS = 2000;
const OVERDUE_MS = 3 * POLL_MS;
const PANELS = {
  verdict,
  summary,
  reward,
  trial,
  updates,
  holdback,
  recent,
  ledger,
  replicas,
  decisions,
  versions,
};

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
// `trouble` says why the last poll failed, and `isStale` that the policy's status is from an earlier one.
const page = { feed: null, route: currentRoute(), trouble: null, isStale: false, draw, refresh };
page.controls = new Controls(page);

let policies = []; // the status of each
let playground = null;
let opened = null; // the view that is not the overview: { place, view, missing }
let readAt = null;
let isLocked = false;
let isDue = true;
let wake = () => {};

/** `only` names the one panel of the overview that has changed. */
function draw(only) {
  const { feed, route } = page;
  const missing = whatIsMissing();
  const isOverview = Boolean(feed) && !missing && !route.view;
  main.hidden = !policies.length;
  main.classList.toggle("stale", Boolean(page.trouble));
  byId("unlock").hidden = !isLocked;
  byId("overview").hidden = !isOverview;
  byId("view").hidden = isOverview;
  const title = missing ? "Not found" : feed && route.view && VIEWS.get(route.view).title;
  document.title = [title, feed?.name, "liveloop"].filter(Boolean).join(" · ");
  drawFrame();
  if (isOverview) drawOverview(only);
  else render(byId("view"), missing ? notFound(missing) : opened?.view.view());
}

function drawFrame() {
  const { feed, trouble } = page;
  render(byId("heading"), feed && [chooser(feed), states(feed.status, page.isStale)]);
  render(byId("tabs"), feed && tabs(feed.name, page.route));
  render(
    byId("controls"),
    feed && [page.controls.view(), key.get() && h("button", { key: "lock", onclick: lock }, "Forget key")],
  );
  const age = feed && readAt && ` The figures below are from ${clock(readAt)}.`;
  render(byId("trouble"), trouble && h("p.banner.bad", null, sentence(trouble), age));
  render(byId("outcome"), feed && page.controls.outcome());
}

function drawOverview(only) {
  const shown = Object.keys(PANELS).filter((id) => !only || id === only);
  for (const panel of shown.map(byId)) {
    // In an outage, a panel that stood still would go on saying that all is well.
    if (panel.classList.toggle("held", !page.isStale && holdsSelection(panel))) continue;
    // An empty panel is not displayed, so a chart would measure it as having no width.
    if (!panel.hasChildNodes()) render(panel, h("div"));
    render(panel, PANELS[panel.id](page, panel));
  }
  render(byId("playground"), playground.view()); // what it has shown stays, so it need not be held
}

function whatIsMissing() {
  if (!policies.length) return null;
  if (!page.feed) return `this server has no policy named “${page.route.policy}”`;
  return lacking(page.route, page.feed.status) ?? opened?.missing;
}

function notFound(reason) {
  const link = ({ policy }) => h("a.button", { key: policy, href: address(policy) }, `Open ${policy}`);
  return h(
    "section.card.missing",
    null,
    h("h2", null, "Not found"),
    h("p", null, sentence(reason)),
    h("div.links", null, (page.feed ? [page.feed.status] : policies).map(link)),
  );
}

function chooser(feed) {
  if (policies.length === 1) return h("strong", null, feed.name);
  const choose = (event) => go(address(event.target.value, VIEWS.get(page.route.view)?.tab));
  const option = ({ policy }) => h("option", { key: policy, selected: policy === feed.name }, policy);
  return h("select", { "aria-label": "Policy", onchange: choose }, policies.map(option));
}

/** Makes the feed and the view that the address names, unless they are open already. */
function follow() {
  const route = currentRoute();
  const status = route.policy
    ? policies.find((own) => own.policy === route.policy)
    : (policies.find((own) => own.stages) ?? policies[0]);
  page.route = route;
  if (status?.policy !== page.feed?.name) openPolicy(status);
  if (!status) return;
  page.feed.status = status;
  const View = !lacking(route, status) && VIEWS.get(route.view).View;
  const place = View ? address(status.policy, route.view, route.id) : undefined;
  if (place === opened?.place) return;
  closeView();
  if (View) opened = { place, view: new View(page), missing: null };
}

/** Leaves nothing of the policy that was shown. */
function openPolicy(status) {
  closeView();
  playground?.stop();
  page.controls.dismiss();
  for (const panel of main.querySelectorAll("section")) render(panel);
  page.feed = status ? new Feed(status) : null;
  if (!status) return;
  playground = new Playground(page);
  // Until something has been trained the charts are empty, so a newcomer meets the playground first.
  byId(status.inferences.trained ? "holdback" : "summary").after(
    byId("overview").querySelector(".stack"),
    byId("recent"),
  );
}

function closeView() {
  opened?.view.stop?.();
  opened = null;
  render(byId("view"));
}

async function read() {
  const sent = key.get();
  let isStale = true;
  try {
    const reply = await readStatuses();
    if (sent !== key.get()) return; // the key was forgotten meanwhile
    policies = reply.policies;
    isStale = false;
    isLocked = false;
    readAt = Date.now();
    follow();
    if (page.feed) await readPolicy(page.feed, opened);
    page.trouble = null;
  } catch (error) {
    page.trouble = error.status === 401 ? null : error.message;
    if (error.status === 401 && sent === key.get())
      askForKey(sent ? `That key was refused: ${error.message}.` : "");
  }
  page.isStale = isStale;
  draw();
}

/** A server that hangs must not look well until the request times out. */
async function readStatuses() {
  const overdue = setTimeout(() => {
    page.isStale = true;
    page.trouble = "the server is slow to answer";
    draw();
  }, OVERDUE_MS);
  try {
    return await get("admin/policies");
  } finally {
    clearTimeout(overdue);
  }
}

async function readPolicy(feed, shown) {
  await feed.refresh(!page.route.view);
  if (!shown || shown !== opened) return;
  try {
    await shown.view.read?.();
    shown.missing = null;
  } catch (error) {
    if (error.status === 404) shown.missing = error.message;
    else if (shown === opened) throw error;
  }
}

function navigate() {
  const left = opened;
  follow();
  draw();
  refresh();
  if (opened === left) return;
  scrollTo(0, 0);
  // The link that was followed may be gone, and the keyboard would start again from the header.
  if (document.activeElement === document.body) main.focus({ preventScroll: true });
  opened?.view.arrive?.();
}

function askForKey(refusal) {
  isLocked = true;
  key.forget();
  policies = [];
  openPolicy(null);
  byId("refusal").textContent = refusal;
  draw();
  byId("unlock").elements.key.focus();
}

function lock() {
  askForKey("");
  refresh();
}

function refresh() {
  isDue = true;
  wake();
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  const given = event.target.elements.key.value.trim();
  event.target.reset();
  if (!/^[ -~]+$/.test(given)) return askForKey("A key has only ASCII letters, digits and signs.");
  key.set(given);
  refresh();
};
addEventListener("hashchange", navigate);
addEventListener("resize", () => draw());
document.addEventListener("visibilitychange", refresh);

for (;;) {
  if (isDue || !(document.hidden || (isLocked && !key.get()))) {
    isDue = false;
    await read();
  }
  if (!isDue) await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
}
