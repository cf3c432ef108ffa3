// A line chart over time. A point is {time, value, low?, high?}, and a mark is {time, label, tone}.

import { h } from "./dom.js";
import { clock, day, known, number } from "./format.js";

const MARGIN = { left: 48, right: 8, top: 18, bottom: 24 };
const [MINUTE, HOUR, DAY] = [60, 3600, 86_400];
const TIME_STEPS = [
  1,
  2,
  5,
  10,
  15,
  30,
  MINUTE,
  2 * MINUTE,
  5 * MINUTE,
  15 * MINUTE,
  30 * MINUTE,
  HOUR,
  3 * HOUR,
  6 * HOUR,
  12 * HOUR,
  DAY,
];
const PIXELS_PER_POINT = 6;
const cursors = new Map(); // by chart: the time that is being read off

/** `describe` turns the point under the cursor, or else the newest, into the line above the chart. */
export function chart({
  name,
  series,
  width,
  height,
  describe,
  redraw,
  marks = [],
  ticks = [],
  fromZero = false,
}) {
  if (!(width > MARGIN.left + MARGIN.right)) return null; // its panel is hidden, or not laid out yet
  const room = Math.max(8, Math.floor((width - MARGIN.left) / PIXELS_PER_POINT));
  const lines = series.map((own, at) => ({
    ...own,
    tone: `series-${at % 4}`,
    points: thin(own.points, room),
  }));
  const drawn = lines.filter((own) => own.points.length);
  const points = drawn.flatMap((own) => own.points);
  if (!points.length) return null;
  const times = [...new Set(points.map((point) => point.time))].sort((a, b) => a - b);
  const end = Math.max(times.at(-1), ...marks.map((mark) => mark.time));
  const start = Math.min(times[0], end - 5000);
  const [bottom, right] = [height - MARGIN.bottom, width - MARGIN.right];
  const levels = levelsFor(points, fromZero, height > 200 ? 5 : 3);
  const x = scale(start, end, MARGIN.left, right);
  const y = scale(levels[0], levels.at(-1), bottom, MARGIN.top);
  // An inner svg cuts off the widest intervals, and leaves room for a dot at the edge.
  const plot = { "aria-hidden": "true", y: MARGIN.top - 4, width, height: bottom - MARGIN.top + 8 };
  plot.viewBox = `0 ${plot.y} ${width} ${plot.height}`;
  const cursor = cursors.has(name) ? nearest(times, cursors.get(name)) : null;
  const shown = drawn.map((own) => ({
    ...own,
    point: nearest(own.points, cursor ?? end, (point) => point.time),
  }));

  const move = (time) => (time === null ? cursors.delete(name) : cursors.set(name, time), redraw());
  const point = (event) =>
    move(
      scale(MARGIN.left, right, start, end)(event.clientX - event.currentTarget.getBoundingClientRect().left),
    );
  const step = (event) => {
    const at = times.indexOf(cursor ?? times.at(-1));
    const next = { ArrowLeft: times[at - 1], ArrowRight: times[at + 1], Home: times[0], End: times.at(-1) }[
      event.key
    ];
    if (next !== undefined) (move(next), event.preventDefault());
  };
  const handlers = {
    onpointermove: point,
    onpointerdown: point,
    onkeydown: step,
    onpointerleave: () => move(null),
    onblur: () => move(null),
  };

  return [
    h(
      "div.readout",
      { "aria-live": cursor === null ? "off" : "polite" },
      shown.map((own) =>
        h(
          "p",
          null,
          series.length > 1 && h("span.legend", { class: own.tone }, own.name),
          describe(own.point),
        ),
      ),
    ),
    h(
      "svg.chart",
      {
        width,
        height,
        tabindex: 0,
        role: "img",
        "aria-label": `${name} over time. The arrow keys read its points.`,
        ...handlers,
      },
      h(
        "g.levels",
        null,
        levels.map((level) => [
          h("line", { x1: MARGIN.left, x2: right, y1: y(level), y2: y(level) }),
          h("text", { x: MARGIN.left - 8, y: y(level) + 4 }, number(level, 5)),
        ]),
      ),
      h(
        "g.times",
        null,
        timeLabels(start, end, width)
          .filter(([time]) => x(time) < width - 26)
          .map(([time, label]) => h("text", { x: x(time), y: height - 4 }, label)),
      ),
      h("path.ticks", {
        d: ticks
          .filter((time) => time >= start)
          .map((time) => `M${x(time)},${bottom}v5`)
          .join(""),
      }),
      drawMarks(
        marks.filter((mark) => mark.time >= start),
        x,
        bottom,
      ),
      h(
        "svg",
        plot,
        shown.map((own) => drawLine(own, x, y)),
      ),
      cursor !== null && h("line.cursor", { x1: x(cursor), x2: x(cursor), y1: MARGIN.top, y2: bottom }),
    ),
  ];
}

function drawLine({ points, tone, point }, x, y) {
  const path = (own, field) => own.map((each) => `${x(each.time)},${y(each[field])}`).join("L");
  const bounded = points.filter((own) => known(own.low) && known(own.high));
  return h(
    "g.series",
    { key: tone, class: tone },
    bounded.length > 0 &&
      h("path.band", { d: `M${path(bounded, "high")}L${path(bounded.toReversed(), "low")}Z` }),
    h("path.mean", { d: `M${path(points, "value")}` }),
    h("circle", { cx: x(point.time), cy: y(point.value), r: 3.5 }),
  );
}

/** Where there is no room for every label, the later in the list have theirs. */
function drawMarks(marks, x, bottom) {
  const taken = [];
  return marks.toReversed().map(({ time, label, tone }) => {
    const [at, from] = [x(time), x(time) - 7 * label.length - 4];
    const fits = from > 0 && taken.every(([left, right]) => at < left || from > right);
    if (fits) taken.push([from, at]);
    return h(
      "g.mark",
      { class: tone },
      h("line", { x1: at, x2: at, y1: MARGIN.top - 3, y2: bottom }),
      fits && h("text", { x: at + 4, y: MARGIN.top - 7 }, label),
    );
  });
}

/** Runs of points become their means. Bounds are averaged too, as nothing says that batches are independent. */
function thin(points, room) {
  const size = Math.ceil(points.length / room);
  if (size <= 1) return points;
  // What is left over joins the last run. Alone, it would make the figure above the chart the noisiest of all.
  const last = Math.floor(points.length / size) - 1;
  const runs = Map.groupBy(points, (_, at) => Math.min(last, Math.floor(at / size))).values();
  return Array.from(runs, (run) => {
    const value = mean(run.map((point) => point.value));
    const bound = (side) =>
      value + mean(run.filter((point) => known(point[side])).map((point) => point[side] - point.value));
    return { time: run.at(-1).time, value, low: bound("low"), high: bound("high"), run };
  });
}

/** Round values that span the line, and all but the widest of its intervals. */
function levelsFor(points, fromZero, wanted) {
  const sorted = (field) =>
    points
      .map((point) => point[field])
      .filter(known)
      .sort((a, b) => a - b);
  const [values, lows, highs] = ["value", "low", "high"].map(sorted);
  const outliers = Math.floor(lows.length / 10);
  let low = Math.min(values[0], lows[outliers] ?? Infinity, fromZero ? 0 : Infinity);
  let high = Math.max(values.at(-1), highs.at(-1 - outliers) ?? -Infinity);
  if (high - low <= 1e-4 * Math.abs(high)) {
    const pad = Math.abs(high) / 10 || 1;
    [low, high] = [fromZero && low >= 0 ? 0 : low - pad, high + pad];
  }
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 2.5, 5, 10].find((multiple) => multiple * power >= rough);
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  return Array.from({ length: last - first + 1 }, (_, at) => (first + at) * step);
}

function timeLabels(start, end, width) {
  const rough = (end - start) / 1000 / Math.max(3, (width - MARGIN.left) / 80);
  const seconds = TIME_STEPS.find((step) => step >= rough) ?? DAY * Math.ceil(rough / DAY);
  const [step, zone] = [1000 * seconds, new Date(end).getTimezoneOffset() * 60_000];
  const labels = [];
  for (let time = Math.ceil((start - zone) / step) * step + zone; time <= end; time += step) {
    labels.push([time, (time - zone) % (1000 * DAY) ? clock(time, seconds < MINUTE) : day(time + 500 * DAY)]);
  }
  return labels;
}

function scale(from, to, first, last) {
  return (value) => Math.round(10 * (first + ((value - from) / (to - from)) * (last - first))) / 10;
}

function nearest(items, time, timeOf = (item) => item) {
  return items.reduce((best, item) =>
    Math.abs(timeOf(item) - time) <= Math.abs(timeOf(best) - time) ? item : best,
  );
}

function mean(values) {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}
