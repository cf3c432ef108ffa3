// The newest inferences. The list stands still while someone reads it, or watches one of its videos.

import { h, heading, pill, scroller } from "./dom.js";
import { excerpt } from "./excerpt.js";
import { fatePill, rewardPill } from "./fates.js";
import { known, moment } from "./format.js";
import { labelLinks } from "./labels.js";
import { choiceMedia } from "./media.js";
import { address } from "./route.js";

const ARM_TONES = { canary: "accent", holdback: "warn", earlier: "warn" };
const shownOf = new WeakMap(); // by feed

export function recent({ feed }, panel) {
  const isHeld = shownOf.has(feed) && isInUse(panel);
  const updated = (own) => feed.inferences.find((other) => other.id === own.id) ?? own;
  const shown = isHeld ? shownOf.get(feed).map(updated) : feed.inferences;
  shownOf.set(feed, shown);
  const list = h(
    "ul.rows",
    { class: `of-${feed.output}` },
    shown.map((own) => inference(feed.name, own)),
  );
  const all = h("a", { href: address(feed.name, "explore") }, "Explore all");
  return [
    heading("Recent inferences", isHeld && "held while you look", all),
    shown.length ? scroller("Inferences", list) : h("p.empty", null, "No inference is in the log."),
  ];
}

function isInUse(panel) {
  const isPlaying = [...panel.querySelectorAll("video")].some((video) => !video.paused);
  const isPointedAt = matchMedia("(hover: hover)").matches && panel.querySelector("li:hover");
  return Boolean(isPlaying || isPointedAt || panel.querySelector(":focus-visible"));
}

function inference(policy, own) {
  const href = address(policy, "inferences", own.id);
  const hidden = own.n - own.choices.length;
  const step = own.episode_id && known(own.step) && h("span.label", null, `step ${own.step}`);
  return h(
    "li",
    { key: own.id },
    h(
      "div.line",
      null,
      pill(`v${own.policy_version}${own.arm === "live" ? "" : ` ${own.arm}`}`, ARM_TONES[own.arm]),
      h("span.note.grow", null, labelLinks(policy, own), step),
      h("time.note", null, moment(own.created_ms)),
    ),
    h("a.input", { href }, excerpt(own.question) || "(no prompt)"),
    h(
      "div.choices",
      null,
      own.choices.map((each) => choice(policy, own, each)),
    ),
    hidden > 0 && h("a.more", { href }, `and ${hidden} more`),
  );
}

function choice(policy, { id, arm }, own) {
  return h(
    "div.choice",
    null,
    own.media_type ? choiceMedia(policy, id, own.index) : h("p.answer", null, own.text),
    h("div.fate", null, rewardPill(arm, own), fatePill(policy, own)),
    own.correction && h("p.correction", null, h("span.note", null, "corrected to "), own.correction),
    own.feedback && h("p.correction", null, h("span.note", null, "feedback: "), own.feedback),
  );
}
