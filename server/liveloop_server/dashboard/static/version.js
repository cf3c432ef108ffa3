// #POLICY/versions/N: what a version learned from, its report, and what it changed.

import { Failure, get, policyPath } from "./api.js";
import { Changes } from "./changes.js";
import { h, heading, pill } from "./dom.js";
import { excerpt } from "./excerpt.js";
import { rewardPill } from "./fates.js";
import { count, known, moment, sentence } from "./format.js";
import { choiceMedia } from "./media.js";
import { obstacleToComparing, versionName } from "./pair.js";
import { kindsOf, sentencesOf } from "./report.js";
import { Results } from "./results.js";
import { address } from "./route.js";
import { standingNote, standingPill, versionLink } from "./standings.js";

const EXAMPLES = 8;

export class Version {
  #page;
  #number;
  #row = null;
  #lineage = null;
  #lineageError = null;
  #examples = null;
  #changes;

  constructor(page) {
    this.#page = page;
    this.#number = Number(page.route.id);
    this.#changes = new Changes(page, this.#number);
  }

  async read() {
    const { name } = this.#page.feed;
    const [row] = (await get(policyPath(name, `versions?limit=1&before=${this.#number + 1}`))).versions;
    if (row?.version !== this.#number)
      throw new Failure(
        `version ${this.#number} has been forgotten: release.remember says how many are kept`,
        404,
      );
    const isFirstRead = !this.#row;
    this.#row = row;
    if (isFirstRead && row.version) this.#begin(row);
  }

  view() {
    const row = this.#row;
    if (!row) return null;
    return [
      this.#summary(row),
      row.version > 0 && h("div.pair.uneven", null, this.#sources(row), this.#changes.view(row)),
    ];
  }

  stop() {
    this.#examples?.stop();
    this.#changes.stop();
  }

  /** None of these changes with a poll, and none holds up the page. */
  #begin(row) {
    const { feed, draw } = this.#page;
    get(policyPath(feed.name, `versions/${row.version}/lineage`))
      .then((lineage) => (this.#lineage = lineage))
      .catch((error) => (this.#lineageError = error.message))
      .finally(() => draw());
    // A workflow's answers are trained into its stages' versions, so only its lineage names them.
    if (!Object.keys(row.stage_versions).length) {
      this.#examples = new Results(feed, new URLSearchParams({ trained_into: row.version, limit: EXAMPLES }));
      this.#examples.load(() => draw());
    }
    // Pictures cost too much to be made without being asked for.
    const isParentGone = feed.versions.find((own) => own.version === row.parent)?.stored === false;
    if (feed.output === "text" && row.stored && !obstacleToComparing(feed))
      this.#changes.measure(isParentGone ? 0 : row.parent);
  }

  #summary(row) {
    const { name, status } = this.#page.feed;
    const other = row.version ? 0 : status.released_version;
    const canCompare = !obstacleToComparing(this.#page.feed) && row.stored && other !== row.version;
    const pair = { a: 0, b: row.version || other };
    const stages = Object.entries(row.stage_versions);
    return h(
      "section.card.release",
      { "aria-label": "Version" },
      h(
        "div.title",
        null,
        h("div.line", null, h("h2", null, versionName(row.version)), standingPill(this.#page, row)),
        h(
          "div.links",
          null,
          canCompare &&
            h(
              "a.button",
              { href: address(name, "compare", "", pair) },
              row.version ? "Compare with the base model" : "Compare with the live version",
            ),
          h("a.button", { href: address(name, "explore", "", { version: row.version }) }, "Its answers"),
          this.#page.controls.forVersion(row),
        ),
      ),
      h(
        "p.note",
        null,
        standingNote(this.#page, row),
        known(row.parent) && [
          ` Made at ${moment(row.created_ms)}, from `,
          versionLink(name, row.parent),
          ".",
        ],
        stages.map(([stage, own]) => [" ", versionLink(stage, own, `${stage} v${own}`)]),
      ),
      h("p.told", null, sentencesOf(row).join(" ")),
      row.report &&
        h(
          "details",
          null,
          h("summary", null, "The whole report"),
          h("pre", null, JSON.stringify(row.report, null, 2)),
        ),
    );
  }

  #sources(row) {
    const { name } = this.#page.feed;
    const all = address(name, "explore", "", { trained_into: row.version });
    const kind = ([amount, label]) =>
      h("div", { key: label }, h("dt", null, label), h("dd", null, count(amount)));
    return h(
      "section.card",
      { "aria-label": "What it learned from" },
      heading("What it learned from", this.#examples && h("a", { href: all }, "See all")),
      h("dl.kinds", null, kindsOf(row.report, this.#lineage).map(kind)),
      this.#lineageError && h("p.note", null, sentence(this.#lineageError)),
      this.#examples ? this.#listed(this.#examples) : this.#named(),
    );
  }

  #listed({ inferences, isLoading, isComplete, error }) {
    if (error) return h("p.error", null, sentence(error.message));
    if (inferences.length)
      return h(
        "ol.examples",
        null,
        inferences.map((own) => this.#example(own)),
      );
    if (isLoading || !isComplete)
      return h("p.empty", null, isLoading ? "Searching…" : "None was found in time.");
    return h(
      "p.empty",
      null,
      "None is listed: they have expired, were deleted, or a later version took them again.",
    );
  }

  #example(entry) {
    const choice = entry.choices.find((own) => own.index === entry.index) ?? entry.choices[0];
    const href = address(this.#page.feed.name, "inferences", entry.id);
    return h(
      "li",
      { key: entry.id },
      choice.media_type && choiceMedia(this.#page.feed.name, entry.id, choice.index),
      h(
        "div.grow",
        null,
        h("a", { href, dir: "auto" }, excerpt(entry.question ?? entry.input) || "(no prompt)"),
        h("p.note", { dir: "auto" }, excerpt(choice.correction ?? choice.text)),
      ),
      choice.correction && pill("corrected", "accent"),
      choice.feedback && pill("commented"),
      rewardPill(entry.arm, choice),
    );
  }

  #named() {
    const ids = [...new Set(this.#lineage?.inferences.map((own) => own.id))].slice(0, EXAMPLES);
    const link = (id) =>
      h(
        "li",
        { key: id },
        h("a", { href: address(this.#page.feed.name, "inferences", id) }, h("code", null, id)),
      );
    return h("ol.examples", null, ids.map(link));
  }
}
