// A short piece of a long text, around what was searched for.

import { h } from "./dom.js";

const LENGTH = 200;
const BEFORE_MATCH = 30;

export function mentions(text, sought) {
  return Boolean(text && sought?.trim()) && pattern(sought).test(oneLine(text));
}

export function excerpt(text, sought) {
  const whole = oneLine(text ?? "");
  if (!mentions(whole, sought)) return opening(whole);
  const at = whole.search(pattern(sought));
  const before = [...whole.slice(0, at)];
  const lead = before.length > 2 * BEFORE_MATCH ? ["…", ...before.slice(-BEFORE_MATCH)] : before;
  const parts = opening(lead.join("") + whole.slice(at)).split(pattern(sought));
  return parts.map((part, place) => (place % 2 ? h("mark", null, part) : part));
}

function opening(text) {
  const letters = [...text];
  return letters.length > LENGTH ? `${letters.slice(0, LENGTH).join("")}…` : text;
}

function oneLine(text) {
  return text.replace(/\s+/g, " ").trim();
}

/** Its group makes `split` keep the matches. */
function pattern(sought) {
  return new RegExp(`(${oneLine(sought).replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu");
}
