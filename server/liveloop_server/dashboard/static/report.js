// What an update's report and lineage say, in plain words.

import { count, counted, duration, known, number } from "./format.js";

const STOPS = {
  shortened: "It was shortened, as a full step would have moved the model too far.",
  target_kl: "It stopped early, as the model had moved as far as train.target_kl allows.",
  task_kl: "It stopped early, as one task had moved as far as train.task_kl allows.",
  reject_kl: "It stopped early, as the model had moved as far as train.reject_kl allows.",
  deadline: "It stopped early, at train.deadline.",
};

/** The kinds of feedback that it had any of, as [count, name]. An answer can have several. */
export function kindsOf(report, lineage) {
  const fresh = lineage?.inferences ?? [];
  const picks = new Set(fresh.filter((own) => own.is_comparison).map((own) => own.id));
  const kinds = [
    [lineage ? fresh.length : report?.fates?.trained, "New answers"],
    [report?.reviews, "Reviews by operators"],
    [report?.corrections, "Corrections"],
    [report?.hints_used, "Written comments"],
    [report?.taught, "Scored by the teacher"],
    [picks.size, "Picks in Compare"],
    [report?.silent, "Unrated, as the other side"],
    [lineage?.replayed.length, "Replayed from the archive"],
    [new Set(fresh.map((own) => own.user_digest).filter(Boolean)).size, "Named users"],
  ];
  return kinds.filter(([amount]) => amount > 0);
}

export function sentencesOf(row) {
  const { report } = row;
  if (!row.version) return ["This is the base model, as it was loaded. It has learned nothing here."];
  if (report?.outcome === "imported") return ["These weights were imported, and not trained here."];
  if (Object.keys(row.stage_versions).length)
    return ["It joins a version of each stage. Their pages have the reports."];
  if (!report) return ["No report was kept of it."];
  const { reward_min: low, reward_max: high, reward_mean: mean, held_out_gain: gain } = report;
  const dropped = Object.entries(report.fates ?? {}).filter(([fate]) => fate !== "trained");
  const reasons = dropped.map(([fate, amount]) => `${count(amount)} ${fate.replaceAll("_", " ")}`);
  return [
    known(report.samples) &&
      `One update made it, from a batch of ${counted(report.samples, "answer")}, in ${duration(Math.ceil(report.seconds))}.`,
    reasons.length > 0 && `Left out of that: ${reasons.join(", ")}.`,
    known(mean) &&
      `Their rewards ran from ${number(low)} to ${number(high)}, with a mean of ${number(mean)}.`,
    known(report.kl) && `On that batch, it differs from its parent by a KL of ${number(report.kl, 2)}.`,
    STOPS[report.stop_reason],
    known(gain) && `Replaying older feedback ${gain > 0 ? "helped" : "did not help"} it to predict the new.`,
    known(report.drift) && `On everyday chat, it is a KL of ${number(report.drift, 2)} from where it began.`,
  ].filter(Boolean);
}
