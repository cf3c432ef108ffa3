// The audit log, and the list of versions.

import { h, heading, pill, scroller } from "./dom.js";
import { known, moment, number, sentence, words } from "./format.js";
import { standingPill, versionLink } from "./standings.js";

const TONES = {
  promoted: "good",
  rolled_back: "bad",
  paused: "warn",
  pinned: "warn",
  skipped: "warn",
  declined: "bad",
  compared: "warn",
  trial_ended: "warn",
  canary_started: "accent",
  config_changed: "accent",
};

export function decisions(page) {
  const { name, pages } = page.feed;
  const { before, listed, hasOlder } = pages.decisions;
  const rows = listed.toReversed().map((own) => decision(name, own));
  return [
    heading("Audit log"),
    rows.length
      ? h("div", { key: `before ${before}` }, scroller("Decisions", h("ul.rows", null, rows)))
      : h("p.empty", null, before ? "There is no older entry." : "No decision has been taken yet."),
    pager(page, "entries", pages.decisionsPlace, hasOlder ? listed[0].id : null),
  ];
}

export function versions(page) {
  const { pages } = page.feed;
  const { before, listed, landmarks } = pages.versions;
  const shown = [...listed, ...landmarks].toSorted((one, other) => other.version - one.version);
  const rows = shown.map((own, at) => [
    at > 0 && gap(shown[at - 1].version, own.version),
    version(page, own),
  ]);
  const oldest = listed[0]?.version;
  return [
    heading("Versions"),
    h("div", { key: `before ${before}` }, scroller("Versions", h("ul.rows", null, rows))),
    pager(page, "versions", pages.versionsPlace, oldest > 1 ? oldest : null),
  ];
}

function decision(policy, own) {
  return h(
    "li",
    { key: own.id },
    h(
      "div.line",
      null,
      pill(words(own.action), TONES[own.action]),
      known(own.version) && versionLink(policy, own.version),
      h(
        "span.note.grow",
        null,
        `by ${words(own.by)}`,
        own.serving !== own.version && ["; ", versionLink(policy, own.serving), " served"],
      ),
      h("time.note", null, moment(own.time_ms)),
    ),
    own.action === "config_changed"
      ? settings(own)
      : [own.reason && h("p", null, sentence(own.reason)), evidence(own)],
  );
}

/** Not as a sentence, which would give the first key a capital. */
function settings({ reason, evidence: found }) {
  const changes = Object.entries(found?.changes ?? {});
  if (!changes.length) return h("p", null, reason);
  const value = (own) => (own === null || own === undefined ? "unset" : h("code", null, JSON.stringify(own)));
  return changes.map(([name, change]) =>
    h("p", { key: name }, h("code", null, name), " from ", value(change.old), " to ", value(change.new)),
  );
}

function evidence(own) {
  if (!Object.keys(own.evidence ?? {}).length) return null;
  return h(
    "details",
    null,
    h("summary", null, "Evidence"),
    h("pre", null, JSON.stringify(own.evidence, null, 2)),
  );
}

function version(page, own) {
  const { name, status } = page.feed;
  const notes = [origin(own), own.version === status.watch?.good_version && "the last good version"];
  return h(
    "li",
    { key: own.version },
    h(
      "div.line",
      null,
      versionLink(name, own.version),
      standingPill(page, own),
      h("div.buttons", null, page.controls.forVersion(own, { class: "small" })),
    ),
    h("p.note", null, notes.filter(Boolean).join(" · ")),
  );
}

function gap(newer, older) {
  if (newer - older < 2) return null;
  const left = newer - older === 2 ? `v${older + 1} is` : `v${older + 1} to v${newer - 1} are`;
  return h("li.gap", { key: `above ${older}` }, `${left} not on this page`);
}

function origin({ version: own, created_ms: created, stage_versions: stages, report }) {
  if (!own) return "the base model";
  const parts = Object.entries(stages ?? {}).map(([name, its]) => `${name}@${its}`);
  const how = report?.outcome === "imported" ? "imported" : known(report?.kl) && `KL ${number(report.kl, 2)}`;
  return [created && moment(created), parts.join(", ") || how].filter(Boolean).join(" · ");
}

/** `next` is what the older page ends before, or null if there is none. */
function pager(page, noun, place, next) {
  const hasNewer = place.before !== undefined;
  if (!hasNewer && next === null) return null;
  const button = (text, isPossible, turn) => {
    const onclick = () => {
      if (!isPossible) return;
      turn();
      page.refresh();
    };
    return h("button.small", { key: text, "aria-disabled": String(!isPossible), onclick }, `${text} ${noun}`);
  };
  return h(
    "div.pager",
    null,
    button("Newer", hasNewer, () => place.newer()),
    button("Older", next !== null, () => place.older(next)),
  );
}
