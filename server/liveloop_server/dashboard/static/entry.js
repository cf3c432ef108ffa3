// One inference: what it was given, every answer with its feedback, and the version that learned from it.

import { get, inferencePath, post } from "./api.js";
import { conversation, folded } from "./conversation.js";
import { h, heading, pill } from "./dom.js";
import { fatePill, FATES, rewardPill } from "./fates.js";
import { clock, day, known, moment, number, words } from "./format.js";
import { callersLabels, filterLink, fixedLabels } from "./labels.js";
import { choiceMedia } from "./media.js";
import { obstacleToComparing } from "./pair.js";
import { Review } from "./review.js";
import { address } from "./route.js";
import { scaleOf } from "./scale.js";

const SETTLED_POLL_MS = 15_000; // once nothing of it waits, as it may have to be read from the archive

export class Entry {
  #page;
  #feed;
  #id;
  #entry = null;
  #takenAt = 0;
  #reviews = new Map(); // by choice

  constructor(page) {
    this.#page = page;
    this.#feed = page.feed;
    this.#id = page.route.id;
  }

  async read() {
    const held = this.#entry;
    const isSettled = held && choicesOf(held).every((choice) => choice.fate !== "waiting");
    if (isSettled && Date.now() - this.#takenAt < SETTLED_POLL_MS) return;
    const entry = await get(inferencePath(this.#id, "", { policy: this.#feed.name }));
    if (this.#entry === held) this.#take(entry); // or a review's reply has overtaken it
  }

  view() {
    const entry = this.#entry;
    if (!entry) return [this.#toolbar(), h("p.empty", null, "Loading…")];
    const choices = choicesOf(entry);
    return [
      this.#toolbar(),
      h(
        "div.entry",
        { class: `of-${entry.output}` },
        h(
          "div.exchange",
          null,
          h("section.given.card", null, conversation(this.#feed.name, entry)),
          choices.map((choice) => this.#choice(choice, choices.length)),
        ),
        h("section.facts.card", null, this.#facts()),
      ),
    ];
  }

  #take(entry) {
    this.#entry = entry;
    this.#takenAt = Date.now();
    this.#feed.results?.update(entry);
  }

  #toolbar() {
    const { name, results, output } = this.#feed;
    const listed = results?.inferences ?? [];
    const at = listed.findIndex((own) => own.id === this.#id);
    const link = (text, href) => h("a.button", { key: text, href }, text);
    const step = (text, own) => own && link(text, address(name, "inferences", own.id));
    const back = at < 0 ? address(name, "explore") : address(name, "explore", "", results.query);
    return h(
      "nav.toolbar",
      { "aria-label": "Inference" },
      h("a.back", { href: back }, at < 0 ? "← All inferences" : "← Back to the results"),
      at >= 0 && [step("Previous", listed[at - 1]), step("Next", listed[at + 1])],
      output &&
        !obstacleToComparing(this.#feed) &&
        link("Open in Compare", address(name, "compare", "", { inference: this.#id })),
    );
  }

  #choice(choice, total) {
    const { name, status } = this.#feed;
    const { output, id, arm } = this.#entry;
    const noun = { text: "Answer", image: "Picture", video: "Video", action: "Action" }[output];
    const title = total > 1 ? `${noun} ${choice.index + 1} of ${total}` : noun;
    if (!choice.fate) {
      const why =
        output === "action" ? "The episode ended here, so there was none." : "The archive did not keep it.";
      return h("section.made.card", { key: choice.index }, heading(title), h("p.note", null, why));
    }
    const obstacle = obstacleToReview(this.#entry);
    const maker = arm === "compared" && choice.versions?.[0];
    return h(
      "section.made.card",
      { key: choice.index, "aria-label": title },
      heading(
        title,
        maker && pill(`by v${maker.version}`),
        choice.finish_reason === "length" && pill("cut off at the token limit", "warn"),
        rewardPill(arm, choice),
        fatePill(name, choice),
      ),
      choice.media_type
        ? choiceMedia(name, id, choice.index)
        : h("p.text.answer", { dir: "auto" }, choice.text || h("span.note", null, "(empty)")),
      h("dl.pairs", null, arm !== "compared" && feedbackOn(choice), pair("Learning", this.#learning(choice))),
      obstacle
        ? h("p.note", null, obstacle)
        : this.#review(choice.index).view(choice, this.#entry, scaleOf(status)),
    );
  }

  #learning(choice) {
    const stages = (this.#entry.stages ?? []).map(({ policy, choices }) =>
      h("span.label", null, `${policy} `, fatePill(policy, choices[choice.index])),
    );
    return h("div.learning", { role: "status" }, h("p", null, this.#fateOf(choice)), stages);
  }

  #fateOf({ fate, review, trained_into: version }) {
    const { name, status } = this.#feed;
    if (review?.withdrawn) return "It is withdrawn, so its feedback no longer counts.";
    if (fate === "trained" && known(version))
      return [
        h("a", { href: address(name, "versions", version) }, `Version ${version}`),
        " learned from it.",
      ];
    if (fate !== "waiting" || !review) return FATES.get(fate) ?? words(fate);
    const hindrance = status.paused
      ? " Training is paused."
      : !status.trainer_running && " No trainer is running.";
    return ["The review is saved. The version that learns from it will appear here.", hindrance];
  }

  #review(index) {
    const send = async (fields) => {
      this.#take(
        await post(inferencePath(this.#id, "/review"), { policy: this.#feed.name, index, ...fields }),
      );
      this.#page.refresh();
    };
    if (!this.#reviews.has(index)) this.#reviews.set(index, new Review(send, this.#page.draw));
    return this.#reviews.get(index);
  }

  #facts() {
    const { name } = this.#feed;
    const entry = this.#entry;
    const version = h(
      "a",
      { href: address(name, "versions", entry.policy_version) },
      `version ${entry.policy_version}`,
    );
    const arm = entry.arm && entry.arm !== "live" && ` (${entry.arm})`;
    const label = (own) => pair(own.name, filterLink(name, own.filter, own.text));
    const metadata = callersLabels(entry).map(label);
    return [
      heading("Details", entry.archived && pill("archived")),
      h(
        "dl.pairs",
        null,
        pair("time", `${day(entry.created_ms)}, ${clock(entry.created_ms)}`),
        entry.source ? pair("imported from", entry.source) : pair("made by", [version, arm]),
        fixedLabels(entry).map(label),
        entry.episode_id && known(entry.step) && pair("step", entry.step),
        entry.request_id && pair("request", entry.request_id),
        pair("id", h("code", null, entry.id)),
      ),
      entry.sampling && folded("Sampling settings", JSON.stringify(entry.sampling, null, 2)),
      // Apart, or a caller's key could pass for one of the server's facts.
      metadata.length > 0 && [heading("Metadata"), h("dl.pairs", null, metadata)],
    ];
  }
}

/** A control policy's step is its own one choice. */
function choicesOf(entry) {
  return entry.choices ?? [{ ...entry, index: 0, text: JSON.stringify(entry.action) }];
}

function obstacleToReview({ output, arm, episode_id: episode }) {
  if (output === "action" && episode)
    return "A step takes its reward from its episode, so it cannot be rated alone.";
  return arm === "compared" && "This is one side of a comparison, which takes only a pick.";
}

function feedbackOn({ rewards, correction, feedback, review }) {
  const named = Object.entries(rewards ?? {}).map(([name, value]) => `${name} ${number(value)}`);
  return [
    named.length > 0 && pair("Rewards sent", named.join(" · ")),
    correction && pair("Corrected to", h("p.text.correction", { dir: "auto" }, correction)),
    feedback && pair("Feedback", h("p.text.feedback", { dir: "auto" }, feedback)),
    review && pair("Reviewed", `by an operator, ${moment(review.time_ms)}`),
  ];
}

function pair(name, value) {
  return h("div", { key: name }, h("dt", null, name), h("dd", null, value));
}
