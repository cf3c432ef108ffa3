// The audit log, and the list of versions.

import { h, heading, pill, scroller } from "./dom.js";
import { known, moment, number, sentence, words } from "./format.js";

const TONES = {
  promoted: "good",
  rolled_back: "bad",
  paused: "warn",
  pinned: "warn",
  skipped: "warn",
  declined: "bad",
  compared: "warn",
  canary_started: "accent",
};

export function decisions({ feed }) {
  const row = (own) =>
    h(
      "li",
      { key: own.id },
      h(
        "div.line",
        null,
        pill(words(own.action), TONES[own.action]),
        known(own.version) && h("b", null, `v${own.version}`),
        h(
          "span.note.grow",
          null,
          `by ${words(own.by)}`,
          own.serving !== own.version && `; v${own.serving} serves`,
        ),
        h("time.note", null, moment(own.time_ms)),
      ),
      own.reason && h("p", null, sentence(own.reason)),
      Object.keys(own.evidence ?? {}).length > 0 &&
        h(
          "details",
          null,
          h("summary", null, "Evidence"),
          h("pre", null, JSON.stringify(own.evidence, null, 2)),
        ),
    );
  const rows = feed.decisions.toReversed().map(row);
  return [
    heading("Audit log"),
    rows.length
      ? scroller("Decisions", h("ul.rows", null, rows))
      : h("p.empty", null, "No decision has been taken yet."),
  ];
}

export function versions({ feed: { status, versions: listed }, controls }) {
  const live = status.released_version;
  const action = ({ version, stored }) => {
    if (version === live) return pill("live", "good");
    if (version === status.trial?.candidate) return pill("candidate", "accent");
    if (!stored) return h("span.note", null, "collected");
    return version > live
      ? controls.promote(version, { class: "small" })
      : controls.rollBackTo(version, { class: "small" });
  };
  const row = (own) =>
    h(
      "li.line",
      { key: own.version },
      h("b", null, `v${own.version}`),
      h("span.note.grow", null, origin(own)),
      action(own),
    );
  return [heading("Versions"), scroller("Versions", h("ul.rows", null, listed.toReversed().map(row)))];
}

function origin({ version, created_ms: created, stage_versions: stages, report }) {
  if (!version) return "the base model";
  const parts = Object.entries(stages ?? {}).map(([name, own]) => `${name}@${own}`);
  const how = report?.outcome === "imported" ? "imported" : known(report?.kl) && `KL ${number(report.kl, 2)}`;
  return [moment(created), parts.join(", ") || how].filter(Boolean).join(" · ");
}
