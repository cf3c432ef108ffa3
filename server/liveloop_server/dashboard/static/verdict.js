// The sentence at the top: how the live version stands against the base model.

import { h } from "./dom.js";

const TONES = { better: "good", worse: "bad" };

/** The words are the server's, so that `liveloop status` says the same. The first clause is the answer. */
export function verdict({ feed: { status }, isStale }) {
  if (!status.verdict) return null; // from a replica of an earlier release
  const { sentence, outcome } = status.verdict;
  if (isStale && outcome === "base") return null; // that sentence says what is live, which is not known
  const end = sentence.indexOf(":") + 1;
  const rest = sentence.slice(end).split("`");
  return h(
    "p.verdict",
    { class: isStale ? null : TONES[outcome] },
    isStale && h("span.note", null, "When the server last answered: "),
    h("strong", null, sentence.slice(0, end)),
    rest.map((part, at) => (at % 2 ? h("code", null, part) : part)),
  );
}
