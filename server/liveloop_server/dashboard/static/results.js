// One page of a search of the log and the archive. It is read when asked for, never by a poll: a search may take
// the server a second, and a list that moves cannot be worked through.

import { get, policyPath } from "./api.js";

export const PAGE_SIZE = 20;
const MAX_REQUESTS = 15; // for one page, after which the operator says whether to go on

export class Results {
  inferences = [];
  nextCursor = null;
  isComplete = true; // false while the server has neither filled the page nor reached the end
  isLoading = true;
  error = null;
  openedId = null; // of the entry that was opened from this page
  #feed;
  #loading = new AbortController();

  /** `query` has the API's own parameters. */
  constructor(feed, query) {
    this.#feed = feed;
    this.query = query;
    this.logged = feed.status.inferences.logged;
  }

  async load(onChange) {
    const size = Number(this.query.get("limit") ?? PAGE_SIZE);
    const asked = new URLSearchParams(this.query);
    for (let sent = 1; this.isLoading; sent++) {
      try {
        const reply = await get(policyPath(this.#feed.name, `inferences?${asked}`), this.#loading.signal);
        this.inferences.push(...reply.inferences);
        this.nextCursor = reply.next_cursor;
        this.isComplete = reply.complete || !reply.next_cursor || this.inferences.length >= size;
      } catch (error) {
        this.error = error;
      }
      if (this.#loading.signal.aborted) return;
      this.isLoading = !this.error && !this.isComplete && sent < MAX_REQUESTS;
      asked.set("cursor", this.nextCursor);
      asked.set("limit", size - this.inferences.length);
      onChange();
    }
  }

  stop() {
    this.#loading.abort();
  }

  /** Brings a row up to date with its entry, as the operator may have changed that. */
  update(entry) {
    const row = this.inferences.find((own) => own.id === entry.id);
    if (!row) return;
    this.openedId = entry.id;
    for (const choice of row.choices) {
      const now = entry.choices?.find((own) => own.index === choice.index) ?? entry;
      for (const name of ["reward", "fate", "trained_into", "correction", "feedback"])
        choice[name] = now[name];
      choice.reviewed = Boolean(now.review);
    }
  }
}
