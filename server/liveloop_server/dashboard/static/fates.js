// What became of an answer, in an operator's words.

import { h, pill } from "./dom.js";
import { known, number, words } from "./format.js";
import { address } from "./route.js";

export const FATES = new Map([
  ["waiting", "Nothing has learned from it yet. It waits for feedback, or for the trainer."],
  ["trained", "It was trained on."],
  ["no_reward", "No feedback came in time."],
  ["greedy", "It left nothing to chance, and has no feedback that it could teach with."],
  ["ungraded", "A reward function or a judge gave it no reward."],
  ["undelivered", "It never reached its user in full."],
  ["discarded", "It was never shown, or was withdrawn."],
  ["overruled", "An operator replaced its feedback before that was learned."],
  ["no_signal", "All the rewards in its batch were equal, so there was nothing to learn."],
  ["stale", "The model had changed too much by the time of its reward."],
  ["rejected", "A guard refused the update that its batch made."],
  ["parity_failed", "The server and the trainer disagreed about its batch."],
  ["off_policy", "Another version made its batch, which train.strict_on_policy refuses."],
  ["audit_only", "The learning rate was 0."],
  ["retried", "Its caller went on from another try at this step."],
  ["overridden", "Its caller replaced this action."],
  ["limited", "Its user had already given as much feedback as one user may."],
  ["outrun", "The trainer was behind, and skipped it for fresher answers."],
  ["deleted", "Its user or episode was deleted."],
  ["cut_off", "It came after a gap in its episode, or past the length limit."],
  ["evicted", "What training needs of it had left the store."],
  ["invalid", "It could not be read or scored."],
  ["spool_full", "It was lost while Redis was down."],
]);

/** A pick in Compare is stored as 1 or 0, which is on no scale of rewards. */
export function rewardPill(arm, { reward }) {
  if (!known(reward)) return null;
  if (arm === "compared") return reward ? pill("picked", "accent") : pill("passed over");
  return pill(`reward ${number(reward)}`, "accent");
}

/** It leads to the version that learned from the answer, once there is one. */
export function fatePill(policy, { fate, trained_into: version }) {
  if (fate === "trained" && known(version))
    return h("a.pill.good", { href: address(policy, "versions", version) }, `trained into v${version}`);
  return fate && pill(words(fate), fate === "trained" && "good");
}
