// The pages of versions and of the audit log that are shown, and the versions that are listed on every page.

import { get, policyPath } from "./api.js";

const VERSIONS_PER_PAGE = 50;
const DECISIONS_PER_PAGE = 100;

/** A place in a list that is paged from its newest end. */
class Place {
  #befores = [];

  /** What the page ends before. The newest page has none. */
  get before() {
    return this.#befores.at(-1);
  }

  older(before) {
    if (before !== this.before) this.#befores.push(before); // a second press may come before the page
  }

  newer() {
    this.#befores.pop();
  }
}

export class Pages {
  newest = []; // versions, oldest first, as in the lists below
  versions = { before: undefined, listed: [], landmarks: [] };
  versionsPlace = new Place();
  decisionsPlace = new Place();
  #olderDecisions = null;
  #feed;
  #versionsAt = null;

  constructor(feed) {
    this.#feed = feed;
  }

  get decisions() {
    const listed = this.#feed.decisions;
    return this.#olderDecisions ?? { listed, hasOlder: listed.length >= DECISIONS_PER_PAGE };
  }

  async read(isOverview) {
    await Promise.all([this.#readVersions(isOverview), this.#readDecisions()]);
  }

  async #readVersions(isOverview) {
    const { status, decisions } = this.#feed;
    const before = this.versionsPlace.before;
    const always = [0, status.released_version, status.trial?.candidate, status.watch?.good_version];
    // Whatever else changes a version's standing leaves an entry in the audit log.
    const at = JSON.stringify([isOverview, before, always, status.latest_version, decisions.at(-1)?.id]);
    if (at === this.#versionsAt) return;
    this.newest = await this.#list(VERSIONS_PER_PAGE);
    if (isOverview) {
      const listed = before === undefined ? this.newest : await this.#list(VERSIONS_PER_PAGE, before);
      const isLacking = (version) =>
        Number.isInteger(version) && !listed.some((own) => own.version === version);
      const reads = [...new Set(always)].filter(isLacking).map((version) => this.#one(version));
      this.versions = { before, listed, landmarks: (await Promise.all(reads)).flat() };
    }
    this.#versionsAt = at;
  }

  async #one(version) {
    return (await this.#list(1, version + 1)).filter((own) => own.version === version);
  }

  async #list(limit, before) {
    const query = before === undefined ? `limit=${limit}` : `limit=${limit}&before=${before}`;
    return (await get(policyPath(this.#feed.name, `versions?${query}`))).versions;
  }

  async #readDecisions() {
    const before = this.decisionsPlace.before;
    if (before === undefined) this.#olderDecisions = null;
    if (before === this.#olderDecisions?.before) return;
    // One more than is shown, which tells whether there is a further page.
    const query = `decisions?limit=${DECISIONS_PER_PAGE + 1}&before=${before}`;
    const found = (await get(policyPath(this.#feed.name, query))).decisions;
    const listed = found.slice(-DECISIONS_PER_PAGE);
    this.#olderDecisions = { before, listed, hasOlder: found.length > listed.length };
  }
}
