// What has become of a version, in words. `row` is one of the list of versions.

import { h, pill } from "./dom.js";
import { address } from "./route.js";

const STANDINGS = {
  live: ["live", "good", "is live."],
  candidate: ["candidate", "accent", "is on trial against the live version."],
  served: ["served before", null, "has been the live version before."],
  rejected: ["rejected", "bad", "was rejected, or undone by a rollback. The audit log says why."],
  never_served: ["never served", "warn", "has never been the live version, so it is unproven."],
  not_stored: ["no longer stored", null, "cannot be served, as its weights are no longer stored."],
};

export function standingPill(page, row) {
  if (isUnknown(page, row)) return pill("unknown");
  const [name, tone] = STANDINGS[row.standing];
  return pill(row.standing === "live" && page.feed.status.pinned ? "live, pinned" : name, tone);
}

export function standingNote(page, row) {
  if (isUnknown(page, row)) return `It is not known whether version ${row.version} is being served.`;
  return `Version ${row.version} ${STANDINGS[row.standing][2]}`;
}

export function versionLink(policy, version, text = `v${version}`) {
  return h("a.version", { href: address(policy, "versions", version) }, text);
}

/** The other standings tell of the past, which an outage does not change. */
function isUnknown(page, row) {
  return page.isStale && (row.standing === "live" || row.standing === "candidate");
}
