// An operator's word on one answer: a rating, a correction, a comment, or its withdrawal.

import { h } from "./dom.js";
import { number, sentence } from "./format.js";
import { meaningOf } from "./scale.js";

// By the field of the request that each form fills.
const FORMS = {
  value: {
    opener: "Other score",
    label: "Reward",
    verb: "Save score",
  },
  correction: {
    opener: "Write a correction",
    label: "What it should have said",
    verb: "Save correction",
    hint: "The model is trained to give this answer.",
  },
  feedback: {
    opener: "Comment",
    label: "What was wrong",
    verb: "Save comment",
    hint: "The model learns from this as it does from a user's written feedback.",
  },
  withdraw: {
    opener: "Withdraw",
    verb: "Withdraw it",
    hint: "Its feedback is dropped and never replayed, and the next version unlearns its reward. A correction or a comment that was learned cannot be undone.",
  },
};

export class Review {
  #send;
  #draw;
  #open = null; // the name of a form
  #typed = new Map(); // by form
  #isBusy = false;
  #error = null;

  /** `send` takes the fields of a review. */
  constructor(send, draw) {
    this.#send = send;
    this.#draw = draw;
  }

  view(choice, entry, scale) {
    const rate = (text, value) => {
      const onclick = () => this.#save({ value });
      const isPressed = String(choice.review?.value === value);
      return h(
        "button.rate",
        { key: text, title: `A reward of ${number(value)}`, "aria-pressed": isPressed, onclick },
        text,
      );
    };
    const opener = (name) => {
      const onclick = (event) => this.#toggle(name, event.target.closest(".review"));
      const isOpen = String(this.#open === name);
      return h(
        "button",
        { key: name, class: `opens-${name}`, "aria-expanded": isOpen, onclick },
        FORMS[name].opener,
      );
    };
    const names = entry.output === "text" ? Object.keys(FORMS) : ["value", "withdraw"];
    return h(
      "div.review",
      { role: "group", "aria-label": "Your review", "aria-busy": String(this.#isBusy) },
      h("div.verbs", null, rate("Good", scale.good), rate("Bad", scale.bad), names.map(opener)),
      this.#open && this.#form(this.#open, choice, entry, scale),
      this.#error && h("p.error", { role: "alert" }, sentence(`Nothing was changed: ${this.#error}`)),
    );
  }

  #form(name, choice, entry, scale) {
    const { label, verb, hint = meaningOf(scale, "Good", "Bad") } = FORMS[name];
    const close = (form) => this.#toggle(name, form.closest(".review"));
    const onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) close(event.currentTarget);
    };
    const onsubmit = async (event) => {
      event.preventDefault();
      const form = event.target;
      const text = form.elements.given?.value;
      const given = name === "withdraw" || (name === "value" ? Number(text) : text);
      if (!(await this.#save({ [name]: given }))) return;
      this.#typed.delete(name);
      if (form.isConnected) close(form);
    };
    return h(
      "form",
      { key: name, onsubmit, onkeydown },
      label && h("label", null, label, this.#field(name, choice, entry)),
      h("p.note", null, hint),
      h(
        "div.buttons",
        null,
        h("button", { type: "button", onclick: (event) => close(event.target.form) }, "Cancel"),
        h("button.primary", null, verb),
      ),
    );
  }

  #field(name, choice, { options, source }) {
    const before = {
      value: source ? choice.review?.value : choice.reward, // a file's ratings are on a scale of their own
      correction: choice.correction ?? choice.text,
      feedback: choice.feedback,
    };
    const value = this.#typed.get(name) ?? String(before[name] ?? "");
    const oninput = (event) => this.#typed.set(name, event.target.value);
    const common = { name: "given", required: true, oninput };
    if (name === "value") return h("input", { ...common, type: "number", step: "any", value });
    if (name === "feedback" || !options?.length)
      return h("textarea", { ...common, rows: 4, dir: "auto", value });
    const option = ({ text }) => h("option", { value: text, selected: text === value }, text);
    return h("select", common, options.map(option));
  }

  #toggle(name, element) {
    this.#open = this.#open === name ? null : name;
    this.#error = null;
    this.#draw();
    element.querySelector(this.#open ? "form [name=given], form button" : `.opens-${name}`).focus();
  }

  /** Says whether it was saved. What was typed stays if it was not. */
  async #save(fields) {
    if (this.#isBusy) return false;
    this.#isBusy = true;
    this.#error = null;
    this.#draw();
    try {
      await this.#send(fields);
    } catch (error) {
      this.#error = error.message;
    }
    this.#isBusy = false;
    this.#draw();
    return !this.#error;
  }
}
