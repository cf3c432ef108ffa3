// The rewards that "good" and "bad" stand for. Where users give one to five stars, a 1 would teach the opposite.

import { number } from "./format.js";

export const THUMBS = { good: 1, bad: 0 };

/** The ends of the policy's own rewards. One that has had only one value is held against 0, as in training. */
export function scaleOf({ verdict }) {
  const [low, high] = verdict?.scale ?? [0, 1];
  if (low >= 0 && high <= 1) return THUMBS;
  if (low === high) return { good: Math.max(0, high), bad: Math.min(0, low) };
  return { good: high, bad: low };
}

export function meaningOf({ good, bad }, goodName, badName) {
  return `${goodName} is a reward of ${number(good)}, and ${badName} ${number(bad)}.`;
}
