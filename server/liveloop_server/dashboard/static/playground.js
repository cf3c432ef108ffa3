// Ask the policy, press a thumb, and watch the count move. It is real traffic, through /v1.

import { get, post, stream } from "./api.js";
import { nextBatch } from "./books.js";
import { h, heading, meter } from "./dom.js";
import { asDataUrl, inFormsWords, objectUrl } from "./files.js";
import { count, sentence } from "./format.js";
import { sendOnEnter } from "./keyboard.js";
import { fetchedMedia, mediaView } from "./media.js";
import { meaningOf } from "./scale.js";
import { DEFAULT_NAME, Thumbs, thumbScale, weightedNames } from "./thumbs.js";

const JOB_POLL_MS = 500;

export class Playground {
  #page;
  #feed;
  #turns = [];
  #name = DEFAULT_NAME; // of the reward, where the policy weighs none
  #asking = null; // aborts the answer that is under way

  constructor(page) {
    this.#page = page;
    this.#feed = page.feed;
  }

  view() {
    const { output, status } = this.#feed;
    if (!output || output === "action") return null;
    const { ready, batch_size: size } = status.backlog;
    const clear = h("button.small", { onclick: () => this.#clear() }, "Clear");
    return [
      heading("Playground", this.#turns.length > 0 && clear),
      this.#turns.length
        ? h(
            "div.turns",
            { tabindex: 0, role: "group", "aria-label": "Conversation" },
            h(
              "div",
              null,
              this.#turns.map((turn, at) => this.#turn(turn, at)),
            ),
          )
        : h(
            "p.note",
            { key: "hint" },
            "Ask something, and rate the answer. This is real traffic: ",
            meaningOf(thumbScale(status), "a thumb up", "a thumb down"),
          ),
      this.#form(output === "text"),
      h(
        "p.progress",
        { "aria-live": this.#turns.length ? "polite" : "off" },
        h("span.grow", null, "Rewards accepted ", h("b", null, count(status.rewards.accepted))),
        !status.stages && h("span.note", null, nextBatch(status.backlog)),
      ),
      !status.stages && meter(ready / size, "accent"),
    ];
  }

  stop() {
    this.#asking?.abort();
    for (const turn of this.#turns) turn.thumbs?.stop();
  }

  #clear() {
    this.stop();
    for (const turn of this.#turns.splice(0)) URL.revokeObjectURL(turn.picture);
    this.#page.draw();
  }

  #form(isChat) {
    const submit = (event) => {
      event.preventDefault();
      if (this.#asking) this.#asking.abort();
      else this.#ask(event.target.elements);
    };
    const rename = (event) => {
      this.#name = event.target.value || DEFAULT_NAME;
      this.#page.draw("playground");
    };
    const name = isChat ? "Message" : "Prompt";
    return h(
      "form",
      { onsubmit: submit, novalidate: true },
      h(
        "div.compose",
        null,
        h("textarea", {
          name: "prompt",
          rows: 2,
          placeholder: name,
          "aria-label": name,
          onkeydown: sendOnEnter(Boolean(this.#asking)),
        }),
        h("button.primary", null, this.#asking ? "Stop" : "Send"),
      ),
      h(
        "details",
        null,
        h("summary", null, "Options"),
        isChat
          ? h(
              "label",
              null,
              "Most tokens",
              h("input", { name: "tokens", type: "number", min: 1, value: 128 }),
            )
          : h(
              "label",
              null,
              "Image to start from",
              h("input", { name: "image", type: "file", accept: "image/png,image/jpeg,image/webp" }),
            ),
        !weightedNames(this.#feed.status) &&
          h("label", null, "Reward name", h("input", { placeholder: DEFAULT_NAME, oninput: rename })),
      ),
    );
  }

  #turn(turn, at) {
    return h(
      "div.turn",
      { key: at },
      h("p.asked", null, turn.prompt),
      turn.reasoning && h("p.reasoning.note", null, turn.reasoning),
      turn.text && h("p.answer", null, turn.text),
      turn.picture && mediaView(turn.picture, "image/png"),
      turn.video && fetchedMedia(turn.video),
      turn.progress && h("p.note", null, turn.progress),
      turn.thumbs &&
        h("div.line", null, turn.thumbs.view(this.#name), h("span.note", null, `v${turn.version}`)),
      turn.error && h("p.error", { role: "alert" }, sentence(turn.error)),
    );
  }

  async #ask({ prompt, tokens, image }) {
    if (!prompt.value.trim() && !image?.files.length) return;
    const turn = { prompt: prompt.value, text: "", reasoning: "", progress: "Working…" };
    const { signal } = (this.#asking = new AbortController());
    prompt.value = "";
    this.#turns.push(turn);
    this.#page.draw();
    try {
      const answer = await (tokens
        ? this.#chat(turn, tokens.valueAsNumber, signal)
        : this.#make(turn, image.files[0], signal));
      turn.version = answer.policy_version;
      turn.thumbs = new Thumbs(this.#page, { id: answer.id });
    } catch (error) {
      turn.error = signal.aborted ? "stopped" : inFormsWords(error.message);
      // So that it can be sent again. If something new has been typed, the turn still shows it.
      if (!signal.aborted) prompt.value ||= turn.prompt;
    }
    turn.progress = this.#asking = null;
    this.#page.draw();
    this.#page.refresh();
  }

  async #chat(turn, tokens, signal) {
    const earlier = this.#turns
      .filter((own) => own.thumbs)
      .flatMap((own) => [
        { role: "user", content: own.prompt },
        { role: "assistant", content: own.text },
      ]);
    const body = {
      model: this.#feed.name,
      messages: [...earlier, { role: "user", content: turn.prompt }],
      max_tokens: tokens,
      stream: true,
    };
    let [chunk, frame] = [null, null];
    for await (chunk of stream("v1/chat/completions", body, signal)) {
      const delta = chunk.choices[0]?.delta ?? {};
      turn.text += delta.content ?? "";
      turn.reasoning += delta.reasoning ?? delta.reasoning_content ?? "";
      turn.progress = null;
      frame ??= requestAnimationFrame(() => ((frame = null), this.#page.draw("playground")));
    }
    return chunk;
  }

  async #make(turn, image, signal) {
    const body = {
      model: this.#feed.name,
      prompt: turn.prompt,
      input_reference: image && (await asDataUrl(image)),
    };
    if (this.#feed.output === "video") return this.#film(turn, body, signal);
    const reply = await post("v1/images/generations", body, signal);
    turn.picture = objectUrl(reply.data[0].b64_json, "image/png");
    return reply;
  }

  async #film(turn, body, signal) {
    let job = await post("v1/videos", body);
    const path = `v1/videos/${encodeURIComponent(job.id)}`;
    while (["queued", "in_progress"].includes(job.status)) {
      turn.progress = job.status === "queued" ? "Queued…" : `Working… ${job.progress}%`;
      this.#page.draw("playground");
      await new Promise((resolve) => setTimeout(resolve, JOB_POLL_MS));
      job = await (signal.aborted ? post(`${path}/cancel`, {}) : get(path));
    }
    if (job.status !== "completed") throw new Error(job.error?.message ?? `the job was ${job.status}`);
    turn.video = `${path}/content`;
    return job;
  }
}
