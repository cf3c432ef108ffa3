// <fetched-media path="…">: a picture or video that needs the key, which a plain src could not send.

import { download, inferencePath } from "./api.js";
import { h, render } from "./dom.js";
import { sentence } from "./format.js";

const sight = new IntersectionObserver((entries) =>
  entries.forEach((own) => own.isIntersecting && own.target.load()),
);

class FetchedMedia extends HTMLElement {
  #url = null;
  #loading = new AbortController();

  connectedCallback() {
    sight.observe(this);
  }

  disconnectedCallback() {
    sight.unobserve(this);
    this.#loading.abort();
    URL.revokeObjectURL(this.#url);
  }

  async load() {
    sight.unobserve(this);
    this.#loading = new AbortController();
    try {
      const blob = await download(this.getAttribute("path"), this.#loading.signal);
      render(this, mediaView((this.#url = URL.createObjectURL(blob)), blob.type, this.dataset.alt));
    } catch (error) {
      render(this, h("p.error", null, sentence(error.message)));
    }
  }
}
customElements.define("fetched-media", FetchedMedia);

export function mediaView(src, type, alt = "The generated picture") {
  return type.startsWith("video/")
    ? h("video", { src, controls: true, loop: true, playsinline: true, "aria-label": "The generated video" })
    : h("img", { src, alt });
}

export function fetchedMedia(path) {
  return h("fetched-media", { key: path, path });
}

export function choiceMedia(policy, id, index) {
  return fetchedMedia(inferencePath(id, "/content", { policy, index }));
}

export function sentPicture(policy, id, picture) {
  const path = inferencePath(id, "/content", { policy, picture });
  return h("fetched-media", { key: path, path, "data-alt": "A picture that came with the message" });
}
