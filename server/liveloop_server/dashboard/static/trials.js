// The candidate against the live version, and what is served against an earlier version or the holdback.

import { h, heading, meter, pill } from "./dom.js";
import { count, duration, known, number, percent, sentence, signed, words } from "./format.js";
import { versionLink } from "./standings.js";

export function trial({ feed, controls, isStale }) {
  if (isStale) {
    return [
      heading("Candidate", pill("unknown")),
      h("p.empty", null, "It is not known whether a version is on trial."),
    ];
  }
  const { name: policy, status } = feed;
  const { trial: own, released_version: live } = status;
  if (!own) return [heading("Candidate"), withoutTrial(feed, controls), watch(policy, status.watch)];
  const isCanary = own.phase === "canary";
  const gates = Object.entries(own.gates ?? {}).map(([name, gate]) =>
    h("p.note", { key: name }, h("b", null, sentence(words(name)).replace(/\.$/, ": ")), gate.reason),
  );
  return [
    heading("Candidate", pill(isCanary ? `canary on ${percent(own.share)}` : "at the gates", "accent")),
    h(
      "p.lead",
      null,
      versionLink(policy, own.candidate, `Version ${own.candidate}`),
      " against ",
      versionLink(policy, live, `version ${live}`),
    ),
    isCanary ? canary(own) : h("p.note", null, "It gets no traffic until the gates have passed it."),
    gates,
    h("div.buttons", null, controls.forVersion({ version: own.candidate, standing: "candidate" })),
    watch(policy, status.watch),
  ];
}

function watch(policy, own) {
  if (!known(own?.good_version)) return null;
  const { comparison, last_rollback: undone } = own;
  return [
    h(
      "p.note",
      { key: "good" },
      "The last good version is ",
      versionLink(policy, own.good_version, own.good_version),
      ". A fall in the reward is checked against it.",
    ),
    undone &&
      h(
        "p.note",
        { key: "undone" },
        `Version ${undone.version} was rolled back to ${undone.to}: ${undone.reason}.`,
      ),
    comparison && [
      h("p.lead", { key: "compared" }, `What is live against version ${comparison.version}`),
      difference(comparison.reward, null),
    ],
  ];
}

export function holdback({ feed: { status } }) {
  const own = status.holdback;
  const title = "Lift over the base model";
  if (!own) {
    return [
      heading(title),
      h(
        "p.empty",
        null,
        "Set ",
        h("code", null, "release.holdback.share"),
        " to keep some traffic on the base model, and measure the real lift.",
      ),
    ];
  }
  // A period that has just begun has no interval yet.
  const isFormer = !known(own.reward?.low) && known(own.last_period?.reward?.difference);
  const { reward, units } = isFormer ? own.last_period : own;
  const former = !isFormer && own.last_period?.reward;
  return [
    heading(title, pill(`${percent(own.share)} held back`)),
    difference(reward ?? {}, null),
    h(
      "table",
      null,
      h("tr", null, h("td"), h("th", null, "reward"), h("th", null, "units")),
      ["served", "base"].map((arm) =>
        h(
          "tr",
          null,
          h("th", null, arm),
          h("td", null, number(reward?.[arm])),
          h("td", null, count(units?.[arm])),
        ),
      ),
    ),
    isFormer &&
      h("p.note", null, "These are the last period's figures. The present one has too few rewards so far."),
    known(former?.difference) &&
      h("p.note", null, `The period before: ${signed(former.difference)}, ${bounds(former)}.`),
  ];
}

function withoutTrial({ name: policy, status, versions }, controls) {
  const { mode, pinned, latest_version: latest, released_version: live } = status;
  if (pinned) return h("p.empty", null, `Serving is pinned to version ${live}, so no version is tried.`);
  const newest = versions.find((own) => own.version === latest);
  if (mode === "manual" && latest > live && newest?.standing === "never_served") {
    return [
      h(
        "p.lead",
        null,
        versionLink(policy, latest, `Version ${latest}`),
        " is the newest, and is not served",
      ),
      h("p.note", null, `Version ${live} stays live until you promote another.`),
      h("div.buttons", null, controls.forVersion(newest)),
    ];
  }
  if (mode === "auto") {
    return h(
      "p.empty",
      null,
      "Each version goes live once it has passed any gates. Set ",
      h("code", null, 'release.mode = "canary"'),
      " to try it on a share of the traffic first.",
    );
  }
  return h(
    "p.empty",
    null,
    mode === "canary"
      ? "No canary is running. The trainer's next version begins one."
      : "No new version waits to be promoted.",
  );
}

function canary(own) {
  const { reward, ...guards } = own.metrics ?? {};
  const fewest = Math.min(own.units?.candidate ?? 0, own.units?.live ?? 0);
  const row = ([name, metric]) =>
    h(
      "tr",
      { key: name },
      h("th", null, words(name)),
      h("td", null, number(metric?.candidate)),
      h("td", null, number(metric?.live)),
    );
  const outlook = [
    fewest < own.min_units && `Each arm needs ${count(own.min_units)} units.`,
    own.waiting > 0 && `${count(own.waiting)} more wait for their rewards.`,
    known(own.eta_seconds) && `A decision should take about ${duration(own.eta_seconds)}.`,
    known(own.timeout_ms) && `It times out in ${duration((own.timeout_ms - Date.now()) / 1000)}.`,
  ];
  return [
    difference(reward ?? {}, own.margin),
    h(
      "table",
      null,
      h("tr", null, h("td"), h("th", null, "candidate"), h("th", null, "live")),
      [
        ["reward", reward],
        ...Object.entries(guards).filter(([, metric]) => known(metric.candidate) || known(metric.live)),
      ].map(row),
      h(
        "tr",
        null,
        h("th", null, "units"),
        h("td", null, count(own.units?.candidate)),
        h("td", null, count(own.units?.live)),
      ),
    ),
    fewest < own.min_units && meter(fewest / own.min_units, "accent"),
    h("p.note", null, outlook.filter(Boolean).join(" ")),
  ];
}

/** An interval on an axis that shows zero, and the margin that it must clear. */
function difference(metric, margin) {
  const { difference: middle, low, high } = metric;
  if (!known(middle)) return h("p.note", null, "There are too few units to compare yet.");
  const isBounded = known(low) && known(high);
  const tone = !isBounded ? "" : low > -(margin ?? 0) ? "good" : high < 0 ? "bad" : "";
  const figure = h(
    "p.difference",
    { class: tone },
    h("b", null, signed(middle)),
    isBounded ? ` reward, ${bounds(metric)}` : " reward, with too few units for an interval",
  );
  if (!isBounded) return figure;
  const [from, to] = [Math.min(low, -(margin ?? 0)), Math.max(high, 0)];
  const at = (value) => `${4 + (92 * (value - from)) / (to - from || 1)}%`;
  const rule = (kind, value) => h(`line.${kind}`, { x1: at(value), x2: at(value), y1: 0, y2: 24 });
  return [
    figure,
    h(
      "svg.interval",
      { class: tone, height: 38, "aria-hidden": "true" },
      h("line.axis", { x1: 0, x2: "100%", y1: 12, y2: 12 }),
      margin > 0 && [
        rule("margin", -margin),
        h("title", null, `The dashed line is the margin, ${signed(-margin)}.`),
      ],
      rule("zero", 0),
      h("text", { x: at(0), y: 36 }, "0"),
      h("line.span", { x1: at(low), x2: at(high), y1: 12, y2: 12 }),
      h("circle", { cx: at(middle), cy: 12, r: 5 }),
    ),
  ];
}

function bounds({ low, high }) {
  return `${signed(low)} to ${signed(high)}`;
}
