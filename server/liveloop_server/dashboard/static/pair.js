// Two versions' answers to one prompt, side by side, and the pick between them.

import { differences } from "./diff.js";
import { h, heading, pill } from "./dom.js";
import { objectUrl } from "./files.js";
import { sentence } from "./format.js";
import { mediaView } from "./media.js";
import { overlay } from "./overlay.js";
import { Rating } from "./rating.js";
import { versionLink } from "./standings.js";

const NEITHER = "neither";
const SIDES = ["side-a", "side-b"];

export function versionName(version) {
  return version ? `Version ${version}` : "Base model";
}

/** Why a policy's versions can never be put side by side, or null. */
export function obstacleToComparing({ output, status }) {
  if (output === "action")
    return "A control policy takes no prompt, so its versions cannot be put side by side. A canary compares their rewards.";
  if (status.holds_one_version)
    return "This policy trains its full weights (train.lora_rank = 0), so it holds one version at a time and cannot put two side by side.";
  return null;
}

export class Pair {
  #page;
  #reply;
  #sides;
  #pick;
  #isMarked = true;

  /** `reply` is the server's. */
  constructor(page, reply) {
    this.#page = page;
    this.#reply = reply;
    const marked = (part) => differences(...reply.answers.map((answer) => answer[part] ?? ""));
    const texts = marked("text");
    const reasonings = marked("reasoning");
    this.#sides = reply.answers.map((answer, at) => ({
      ...answer,
      name: versionName(answer.version),
      text: texts[at],
      reasoning: reasonings[at],
      url: answer.media && objectUrl(answer.media, answer.media_type),
    }));
    const itemOf = (chosen) => ({ id: reply.id, ...(chosen === NEITHER ? { discard: true } : { chosen }) });
    this.#pick = new Rating(page, itemOf);
  }

  view() {
    const type = this.#sides[0].media_type;
    return [
      h(
        "div.pair",
        { class: this.#isMarked && "marked" },
        this.#sides.map((side, at) => this.#side(side, at)),
      ),
      this.#footer(!type),
      type &&
        h(
          "section.card",
          { "aria-label": "Differences" },
          heading("Differences"),
          overlay(this.#sides, type),
        ),
    ];
  }

  stop() {
    this.#pick.stop();
    for (const side of this.#sides) URL.revokeObjectURL(side.url);
  }

  #side(side, at) {
    const { name, status } = this.#page.feed;
    const isLive = side.version === status.released_version && !this.#page.isStale;
    const isPicked = this.#pick.value === at;
    const stages = Object.entries(side.stage_versions ?? {}).map(([stage, own]) => `${stage} v${own}`);
    const button = { "aria-pressed": this.#pick.pressed(at), onclick: () => this.#pick.set(at) };
    return h(
      "section.card.side",
      { key: at, class: `${SIDES[at]} ${isPicked ? "picked" : ""}`, "aria-label": side.name },
      heading(side.name, stages.join(" · "), isLive && pill("live", "good"), versionLink(name, side.version)),
      side.reasoning.length > 0 &&
        h("details", null, h("summary", null, "Reasoning"), prose("p.said.note", side.reasoning)),
      side.url ? mediaView(side.url, side.media_type, `The picture of ${side.name}`) : answerOf(side),
      this.#reply.id &&
        h(
          "button.pick",
          button,
          h("span", { "aria-hidden": "true" }, isPicked && "✓ "),
          `${side.name} is better`,
        ),
    );
  }

  #footer(isText) {
    const { id, same, unpickable, seed } = this.#reply;
    const winner = this.#sides[this.#pick.value];
    const onchange = (event) => {
      this.#isMarked = event.target.checked;
      this.#page.draw();
    };
    const takeBack = () => {
      document.querySelector(".picked .pick").focus(); // as this button is about to go
      this.#pick.set(NEITHER);
    };
    let said = "Pick the better one, and the trainer learns from that. Without a pick, this teaches nothing.";
    if (winner)
      said = `Your pick is recorded: training will favour the answer of ${winner.name.toLowerCase()}.`;
    if (!id)
      said = sentence(same ? "The two answers are the same" : `There is nothing to pick: ${unpickable}`);
    return h(
      "div.afterword",
      null,
      h("p", { role: "status" }, said),
      winner && h("button.small", { onclick: takeBack }, "Take it back"),
      this.#pick.note(),
      h(
        "div.aside",
        null,
        `seed ${seed}`,
        isText &&
          h(
            "label",
            null,
            h("input", { type: "checkbox", checked: this.#isMarked, onchange }),
            "Mark differences",
          ),
      ),
    );
  }
}

function answerOf(side) {
  return h(
    "div.grow",
    null,
    side.text.length ? prose("p.said", side.text) : h("p.note", { key: "empty" }, "It wrote no text."),
    side.finish_reason === "length" && h("p.note", null, "Cut off at the most tokens."),
  );
}

/** The space at the end of a mark is left outside it. */
function prose(selector, runs) {
  const run = ({ text, isChanged }) => {
    const words = text.trimEnd() || text;
    return isChanged ? [h("mark", null, words), text.slice(words.length)] : text;
  };
  return h(selector, { dir: "auto" }, runs.map(run));
}
