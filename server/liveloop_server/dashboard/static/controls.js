// Promote, reject, roll back, pin, pause and resume. What changes the served version asks first.
//
// A command holds what the page showed when its button was drawn, and sends that as conditions. So the server
// refuses it if the release has changed while the question was open.

import { policyPath, post } from "./api.js";
import { h } from "./dom.js";
import { clock, known, sentence } from "./format.js";
import { ask } from "./question.js";
import { standingNote } from "./standings.js";

const REWINDS = "The trainer goes back too, and leaves behind what it has learned since.";
const PIN_MEANS = "No other version goes live or is tried until you press Resume.";
const AFTER_A_PIN = {
  auto: "The newest version goes live once it has passed any gates, and so does each one after it.",
  canary: "It stays live until a newer version has won its canary.",
  manual: "It stays live until you promote another.",
};

export class Controls {
  #page;
  #isBusy = false;
  #outcome = null;

  constructor(page) {
    this.#page = page;
  }

  /** The header's buttons. */
  view() {
    const { paused, pinned, released_version: live, previous_version: previous } = this.#status;
    const pause = { title: "Pause training", action: "pause", done: "Paused training." };
    const inFull = (command, key) => this.#button(command, { key }, command.title);
    return [
      this.#button(paused ? this.#resume() : pause, { key: "training" }),
      !pinned && inFull(this.#pin({ version: live, standing: "live" }), "pin"),
      pinned && !paused && this.#button(this.#resume(), { key: "pin" }),
      known(previous) && inFull(this.#rollBack({ version: previous, standing: "served" }), "rollback"),
    ];
  }

  /** The buttons that fit a version's standing. `row` has its `version` and its `standing`. */
  forVersion(row, attributes) {
    return this.#commandsFor(row).map((command) =>
      this.#button(command, { key: command.verb, ...attributes }),
    );
  }

  /** What came of the last command. It tells of the past, and of the present only from the latest status. */
  outcome() {
    if (!this.#outcome) return null;
    const { text, tone, time, target } = this.#outcome;
    const { pinned, released_version: live } = this.#status;
    const isPinned = pinned && live === target && !this.#page.isStale;
    const dismiss = () => {
      this.dismiss();
      this.#page.draw();
    };
    return h(
      "p.banner",
      { class: tone },
      h(
        "span",
        null,
        h("time.note", null, clock(time)),
        " ",
        text,
        isPinned && ` Version ${live} is pinned. ${PIN_MEANS}`,
      ),
      !this.#isBusy && h("button.small", { onclick: dismiss }, "Dismiss"),
    );
  }

  dismiss() {
    this.#outcome = null;
  }

  get #status() {
    return this.#page.feed.status;
  }

  #commandsFor(row) {
    const { pinned, released_version: live } = this.#status;
    if (row.standing === "not_stored") return [];
    if (row.standing === "live") return [pinned ? this.#resume() : this.#pin(row)];
    if (row.standing === "candidate") return [this.#reject(row), this.#promote(row)];
    const isBehind = row.standing === "served" && row.version < live;
    return [isBehind ? this.#rollBack(row) : this.#promote(row), this.#pin(row)];
  }

  #promote(row) {
    const { mode, pinned } = this.#status;
    const isCandidate = row.standing === "candidate";
    return {
      ...this.#naming("Promote", row),
      action: "promote",
      body: { version: row.version, ...this.#conditions(row) },
      consequence: [
        "It becomes the live version at once, without waiting for any gate or canary.",
        !isCandidate && this.#endsTrial(),
        pinned && "The pin moves to it.",
        !pinned && mode === "auto" && "The trainer's next version replaces it.",
      ],
      done: `Promoted version ${row.version}.`,
    };
  }

  #reject(row) {
    const live = this.#status.released_version;
    return {
      ...this.#naming("Reject", row),
      action: "rollback",
      body: { to: live, if_live: live, if_candidate: row.version },
      consequence: [`Version ${live} stays live.`, REWINDS],
      done: `Rejected version ${row.version}.`,
    };
  }

  #rollBack(row) {
    const { mode, pinned } = this.#status;
    const otherwise = mode === "auto" ? " Without a pin, the trainer's next version replaces it." : "";
    return {
      ...this.#naming("Roll back", row, `Roll back to version ${row.version}`),
      action: "rollback",
      body: { to: row.version, ...this.#conditions(row) },
      consequence: [
        "It becomes the live version at once, and those that were served after it count as rejected.",
        REWINDS,
        this.#endsTrial(),
        pinned && "The pin moves to it.",
      ],
      option: !pinned && { field: "pin", name: "Pin it, so that it stays", meaning: PIN_MEANS + otherwise },
      done: `Rolled back to version ${row.version}.`,
    };
  }

  #pin(row) {
    return {
      ...this.#naming("Pin", row),
      action: "reload",
      body: { version: row.version, ...this.#conditions(row) },
      consequence: [
        "It serves as the live version.",
        PIN_MEANS,
        "The trainer does not go back.",
        this.#endsTrial(),
      ],
      done: `Pinned version ${row.version}.`,
    };
  }

  #resume() {
    const { mode, paused, pinned, released_version: live } = this.#status;
    const command = {
      title: "Resume",
      action: "resume",
      body: { if_pinned: false },
      done: "Resumed training.",
    };
    if (!pinned) return command;
    return {
      ...command,
      body: { if_pinned: true, if_live: live },
      question: `Lift the pin on version ${live}?`,
      consequence: [AFTER_A_PIN[mode], paused && "Training goes on too."],
      done: `Lifted the pin on version ${live}.`,
    };
  }

  #naming(verb, row, title = `${verb} version ${row.version}`) {
    const isDoubtful = row.standing === "rejected" || row.standing === "never_served";
    return { verb, title, question: `${title}?`, warning: isDoubtful && standingNote(this.#page, row) };
  }

  /** Only on what stands still in this mode. Under `auto`, a version is live for seconds. */
  #conditions({ standing }) {
    const { mode, pinned, trial, released_version: live } = this.#status;
    return {
      if_standing: standing === "live" ? "served" : standing,
      if_pinned: pinned,
      if_live: mode !== "auto" || pinned ? live : null,
      if_candidate: mode === "canary" ? (trial?.candidate ?? 0) : null,
    };
  }

  #endsTrial() {
    const { mode, trial } = this.#status;
    if (!trial) return null;
    return mode === "canary"
      ? `The trial of version ${trial.candidate} ends.`
      : "Any trial at the gates ends.";
  }

  #button(command, attributes, text = command.verb ?? command.title) {
    return h(
      "button",
      {
        ...attributes,
        "aria-label": text !== command.title && command.title,
        "aria-disabled": String(this.#isBusy), // not `disabled`, which would take the keyboard's focus away
        onclick: () => this.#run(command),
      },
      text,
    );
  }

  async #run(command) {
    if (this.#isBusy) return;
    const feed = this.#page.feed;
    const verb = command.verb ?? command.title;
    const answer = command.question
      ? await ask({ ...command, verb: command.warning ? `${verb} anyway` : verb })
      : {};
    if (!answer || feed !== this.#page.feed) return;
    const body = { ...command.body };
    if (command.option) body[command.option.field] = answer.isTicked;
    this.#isBusy = true;
    this.#say(feed, { text: `${command.title}: waiting for every replica…` });
    const outcome = await post(policyPath(feed.name, command.action), body).then(
      () => ({ text: command.done, tone: "good", target: body.to ?? body.version }),
      (error) => ({ text: failure(command, error), tone: "bad" }),
    );
    this.#isBusy = false;
    this.#say(feed, outcome);
    this.#page.refresh();
  }

  #say(feed, outcome) {
    if (feed === this.#page.feed) this.#outcome = { ...outcome, time: Date.now() };
    this.#page.draw();
  }
}

function failure({ title }, error) {
  const deed = title[0].toLowerCase() + title.slice(1);
  if (!error.status) return `The call to ${deed} got no answer. The audit log shows whether it took effect.`;
  return sentence(`could not ${deed}. The server said: ${error.message}`);
}
