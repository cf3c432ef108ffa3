// <media-overlay first="…" second="…" type="…">: two pictures or videos laid over each other.
// A wipe shows a part of each, and a map shows where they differ.

import { h, render } from "./dom.js";
import { percent } from "./format.js";

const MOST_GAIN = 32; // by which the map brightens small differences

class MediaOverlay extends HTMLElement {
  #sources = [];
  #split = 50;
  #time = 0;
  #isSeeking = false;
  #note = "";

  async connectedCallback() {
    this.#draw();
    try {
      this.#sources = await Promise.all(["first", "second"].map((name) => this.#load(name)));
      await this.#show();
    } catch {
      this.#note = "This browser cannot read the files, so they cannot be laid over each other.";
    }
    this.#draw();
  }

  get #isVideo() {
    return this.getAttribute("type").startsWith("video/");
  }

  #load(name) {
    const source = document.createElement(this.#isVideo ? "video" : "img");
    source.src = this.getAttribute(name);
    return new Promise((resolve, reject) => {
      source.addEventListener(this.#isVideo ? "loadeddata" : "load", () => resolve(source));
      source.addEventListener("error", reject);
    });
  }

  #draw() {
    const slider = (label, value, set) => {
      const oninput = (event) => {
        set(event.target.valueAsNumber);
        this.#show();
      };
      return h(
        "label",
        { key: label },
        label,
        h("input", { type: "range", min: 0, max: 100, value, oninput }),
      );
    };
    const picture = (name, label) => h(`canvas.${name}`, { role: "img", "aria-label": label });
    const { first, second } = this.dataset;
    render(
      this,
      h(
        "figure",
        { key: "wipe" },
        picture("wipe", `${first} on the left of a line, and ${second} on its right`),
        slider(`Wipe: ${first} on the left, ${second} on the right`, this.#split, (to) => (this.#split = to)),
      ),
      h(
        "figure",
        { key: "map" },
        picture("map", "Where the two differ"),
        h("figcaption.note", null, this.#note),
      ),
      this.#isVideo && slider("Moment of the videos", this.#time, (to) => (this.#time = to)),
    );
  }

  /** Both videos stand at one frame, since two that play drift apart and would seem to differ. */
  async #show() {
    if (this.#isSeeking || !this.#sources.length) return;
    this.#isSeeking = true;
    for (let reached = null; this.#isVideo && reached !== this.#time;) {
      reached = this.#time;
      await Promise.all(this.#sources.map((video) => seek(video, reached / 100)));
    }
    this.#isSeeking = false;
    this.#paint(...this.#sources.map(pixelsOf));
    this.#draw();
  }

  #paint(first, second) {
    const edge = Math.round((first.width * this.#split) / 100);
    const wipe = contextOf(this.querySelector(".wipe"), first);
    wipe.putImageData(second, 0, 0);
    wipe.putImageData(first, 0, 0, 0, 0, edge, first.height);
    wipe.fillStyle = "white";
    wipe.fillRect(edge - first.width / 600, 0, first.width / 300, first.height);

    const { map, mean, gain } = differenceOf(first, second);
    contextOf(this.querySelector(".map"), first).putImageData(map, 0, 0);
    const subject = this.#isVideo ? "In this frame, pixels" : "Pixels";
    const brightening = gain > 1 ? ` Differences are shown ${gain} times as bright.` : "";
    this.#note = `${subject} differ by ${percent(mean)} on average. Black is unchanged.${brightening}`;
  }
}
customElements.define("media-overlay", MediaOverlay);

/** `sides` each have a `url` and a `name`. */
export function overlay([first, second], type) {
  const names = { "data-first": first.name, "data-second": second.name };
  return h("media-overlay", { key: first.url, first: first.url, second: second.url, type, ...names });
}

function seek(video, share) {
  return new Promise((resolve) => {
    video.onseeked = resolve;
    video.currentTime = share * video.duration;
  });
}

function pixelsOf(source) {
  const width = source.videoWidth ?? source.naturalWidth;
  const height = source.videoHeight ?? source.naturalHeight;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(source, 0, 0);
  return context.getImageData(0, 0, width, height);
}

function contextOf(canvas, { width, height }) {
  return Object.assign(canvas, { width, height }).getContext("2d");
}

function differenceOf(first, second) {
  const map = new ImageData(first.width, first.height);
  const isAlpha = (at) => at % 4 === 3;
  let total = 0;
  let largest = 1;
  for (let at = 0; at < map.data.length; at++) {
    map.data[at] = isAlpha(at) ? 0 : Math.abs(first.data[at] - second.data[at]);
    total += map.data[at];
    largest = Math.max(largest, map.data[at]);
  }
  const gain = Math.min(MOST_GAIN, Math.floor(255 / largest));
  for (let at = 0; at < map.data.length; at++) map.data[at] = isAlpha(at) ? 255 : gain * map.data[at];
  return { map, mean: total / (255 * 3 * first.width * first.height), gain };
}
