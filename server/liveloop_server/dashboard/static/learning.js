// The charts of what the trainer's batches showed.

import { chart } from "./chart.js";
import { h, heading } from "./dom.js";
import { counted, known, moment, number, words } from "./format.js";

const GAP = 20; // between the small charts, as in the stylesheet
const MARKS = { promoted: ["", "good"], pinned: ["pinned to ", "warn"], rolled_back: ["back to ", "bad"] };
const CHANGED = { config: "config", system_prompt: "prompt" };
const CHANGES_LISTED = 3;
const FIGURES = [
  ["kl", "KL", "how far each update moved"],
  ["entropy", "Entropy", "how varied the policy is"],
  ["parity_error", "Parity error", "server against trainer"],
];

export function reward({ feed, draw }, panel) {
  const batches = [...feed.histories.values()].flat();
  const field = batches.some((batch) => batch.return) ? "return" : "reward";
  const title =
    field === "return" ? "Episode return" : feed.output === "action" ? "Reward per step" : "Reward";
  const series = seriesOf(feed, (batch) => ({
    value: batch[field]?.mean,
    low: batch[field]?.low,
    high: batch[field]?.high,
  }));
  const published = batches.filter((batch) => known(batch.version));
  const releases = feed.decisions
    .filter((own) => own.action in MARKS)
    .map((own) => ({
      time: own.time_ms,
      label: `${MARKS[own.action][0]}v${own.serving}`,
      tone: MARKS[own.action][1],
    }));
  // Versions that go live as they are trained are in no decision.
  const isPromoted = feed.status.stages || releases.some((mark) => mark.tone === "good");
  const changes = changesSince(feed, batches);
  const marks = [...(isPromoted ? [] : milestones(published)), ...releases, ...changes];
  const ticks = published.map((batch) => batch.time_ms);
  const describe = (point) => [
    h("b", null, number(point.value)),
    known(point.low) && ` ${number(point.low)} to ${number(point.high)}`,
    ` · ${source(point, field)} · ${moment(point.time)}`,
  ];
  const width = widthOf(panel);
  const drawn = chart({
    name: title,
    series,
    width,
    height: width < 500 ? 210 : 280,
    marks,
    ticks,
    describe,
    redraw: () => draw(panel.id),
  });
  const legend = [
    h("span.key.band", null, "95% interval"),
    h("span.key.tick", null, "version trained"),
    releases.length > 0 && h("span.key.mark", null, "released"),
    changes.length > 0 && h("span.key.change", null, "changed"),
  ];
  return [
    heading(title, drawn && legend),
    drawn ?? h("p.empty", null, "The chart begins with the trainer's first batch."),
    drawn &&
      changes.length > 0 &&
      h(
        "ul.changes",
        null,
        changes
          .slice(-CHANGES_LISTED)
          .map(({ time, text }) => h("li.note", null, `${moment(time)} · ${text}`)),
      ),
  ];
}

export function updates({ feed, draw }, panel) {
  const columns = widthOf(panel) < 600 ? 1 : FIGURES.length;
  const width = Math.floor((widthOf(panel) - GAP * (columns - 1)) / columns);
  const marks = changesSince(feed, [...feed.histories.values()].flat());
  const figure = ([field, name, meaning]) => {
    const series = seriesOf(feed, (batch) => ({ value: batch[field] }));
    const describe = (point) => [h("b", null, number(point.value)), ` ${moment(point.time)}`];
    const drawn = chart({
      name,
      series,
      width,
      height: 140,
      marks,
      fromZero: field !== "entropy",
      describe,
      redraw: () => draw(panel.id),
    });
    return h(
      "figure",
      { style: { width: `${width}px` } },
      h("figcaption", null, h("h2", null, name), h("p.note", null, meaning)),
      drawn ?? h("p.empty", null, whyEmpty(feed, field)),
    );
  };
  return h("div.figures", null, FIGURES.map(figure));
}

function whyEmpty(feed, field) {
  const hasTrained = [...feed.histories.values()].flat().some((batch) => known(batch.version));
  const isFinished = hasTrained && ["image", "video"].includes(feed.output);
  return field === "parity_error" && isFinished
    ? "Finished pictures have no log-probabilities to compare."
    : "No figure yet.";
}

/** Marks for the changes of config or system prompt that fall within the charts. */
function changesSince(feed, batches) {
  const start = Math.min(...batches.map((batch) => batch.time_ms));
  return (feed.status.changes ?? [])
    .filter((change) => change.time_ms >= start)
    .map(({ time_ms: time, what, keys }) => ({
      time,
      label: CHANGED[what] ?? words(what),
      tone: "accent",
      text: `the ${words(what)} changed${keys.length ? `: ${keys.join(", ")}` : ""}`,
    }));
}

function milestones(published) {
  const every = [1, 2, 5, 10, 20, 50, 100].find((step) => published.length <= 8 * step) ?? 200;
  const round = published.filter((batch) => batch.version % every === 0);
  return round.map((batch) => ({ time: batch.time_ms, label: `v${batch.version}` }));
}

function seriesOf(feed, read) {
  return Array.from(feed.histories, ([name, batches]) => ({
    name,
    points: batches
      .map((batch) => ({ time: batch.time_ms, batch, ...read(batch) }))
      .filter((point) => known(point.value)),
  }));
}

function source({ batch, run }, field) {
  if (run) return `mean of ${run.length} batches`;
  const size = counted(batch[field].count, field === "return" ? "episode" : "reward");
  return `${size} · ${known(batch.version) ? `made v${batch.version}` : words(batch.outcome)}`;
}

function widthOf(panel) {
  const inner = panel.clientWidth - 2 * parseFloat(getComputedStyle(panel).paddingLeft);
  return Math.max(0, Math.floor(inner) - 1);
}
