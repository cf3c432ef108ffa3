// What the page knows of one policy, and how it catches up.

import { get, policyPath } from "./api.js";
import { Pages } from "./pages.js";

const MAX_POINTS = 1000;
const LISTED = { inferences: 12, decisions: 100 };

export class Feed {
  histories = new Map(); // by the model that is trained: the policy, or each stage of a workflow
  decisions = [];
  inferences = [];
  output = null;
  pages = new Pages(this);
  results = null; // the page of Explore that was read last
  places = new Map(); // of Explore's later pages, by their query: { previous, first }

  constructor(status) {
    this.name = status.policy;
    this.status = status;
  }

  /** The newest, oldest first. */
  get versions() {
    return this.pages.newest;
  }

  /** Takes whatever can be had, and then throws the first failure. */
  async refresh(isOverview) {
    const models = this.status.stages ? Object.keys(this.status.stages) : [this.name];
    const reads = [this.#decisions(), this.pages.read(isOverview)];
    if (isOverview) reads.push(...models.map((model) => this.#history(model)));
    if (isOverview || !this.output) reads.push(this.#recent());
    const failed = (await Promise.allSettled(reads)).find((read) => read.status === "rejected");
    if (failed) throw failed.reason;
  }

  async #history(model) {
    if (!this.histories.has(model)) this.histories.set(model, []);
    this.histories.set(model, await extend(this.histories.get(model), model, "history", MAX_POINTS));
  }

  async #decisions() {
    this.decisions = await extend(this.decisions, this.name, "decisions", LISTED.decisions);
  }

  async #recent() {
    const reply = await get(policyPath(this.name, `inferences?limit=${LISTED.inferences}`));
    this.inferences = reply.inferences;
    this.output = reply.output;
  }
}

async function extend(held, policy, kind, limit) {
  const after = held.length ? `&after=${held.at(-1).id}` : "";
  const more = (await get(policyPath(policy, `${kind}?limit=${limit}${after}`)))[kind];
  // A tab that was hidden for long skips to the newest.
  if (after && more.length === limit) return extend([], policy, kind, limit);
  return [...held, ...more].slice(-limit);
}
