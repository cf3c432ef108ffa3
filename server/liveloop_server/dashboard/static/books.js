// The diagnosis, the counts, and who is running.

import { h, heading, meter, pill } from "./dom.js";
import { count, counted, number, words } from "./format.js";
import { versionLink } from "./standings.js";

export function states(status, isStale) {
  if (isStale) return [pill("serving unknown"), pill("trainer unknown")];
  return [
    pill(`${status.mode} release`),
    status.pinned && pill(`pinned to version ${status.released_version}`, "warn"),
    status.paused && pill("training paused", "warn"),
    status.trainer_running ? !status.paused && pill("trainer running", "good") : pill("no trainer", "bad"),
  ];
}

export function summary({ feed: { name: policy, status }, isStale }) {
  const { inferences, rewards, backlog, episodes, stages } = status;
  const parts = Object.entries(stages ?? {}).map(([name, stage]) => `${name}@${stage.version}`);
  const feedback = episodes?.finished
    ? tile("Episodes", count(episodes.finished), `recent return ${number(episodes.recent_mean_return)}`)
    : tile("Rewards", count(rewards.accepted), `${count(rewards.too_late)} too late`);
  const live = status.released_version;
  const diagnosis = isStale
    ? "It is not known what is served, or whether anything is being learned."
    : status.diagnosis;
  return [
    h("p.diagnosis", null, withCode(diagnosis)),
    h(
      "dl.tiles",
      null,
      isStale
        ? tile("Live version", "unknown", `it was ${live}`)
        : tile(
            "Live version",
            versionLink(policy, live, live),
            parts.join(", ") || `the newest is ${status.latest_version}`,
          ),
      tile("Logged", count(inferences.logged), `${count(inferences.waiting)} waiting`),
      feedback,
      tile("Trained on", count(inferences.trained), stages ? "by any stage" : nextBatch(backlog)),
    ),
  ];
}

export function ledger({ feed: { status } }) {
  const { logged, waiting, trained, dropped } = status.inferences;
  const fate = (name, size, tone) =>
    h("li", { key: name }, h("span", null, name), meter(size / logged, tone), h("b", null, count(size)));
  const { accepted, too_late: late, orphan } = status.rewards;
  const graders = Object.entries(status.graders).map(([name, own]) =>
    h(
      "p.note",
      { key: name },
      `Grader ${name}: ${counted(own.answers, "answer")}, ${counted(own.failures, "failure")}`,
      own.last_failure && `, last with: ${own.last_failure}`,
    ),
  );
  return [
    heading("Ledger", `${count(logged)} logged`),
    h(
      "ul.bars",
      null,
      fate("trained", trained, "good"),
      fate("waiting", waiting),
      Object.entries(dropped).map(([reason, size]) => fate(`dropped: ${words(reason)}`, size, "warn")),
    ),
    h(
      "p.note",
      null,
      `Rewards: ${count(accepted)} accepted, ${count(late)} too late, ${count(orphan)} orphaned`,
    ),
    graders,
  ];
}

export function replicas({ feed: { status }, isStale }) {
  if (isStale)
    return [heading("Replicas", pill("unknown")), h("p.empty", null, "It is not known which are up.")];
  const row = (own) => {
    const others = own.held.filter((version) => version !== own.version);
    return h(
      "li",
      { key: own.id },
      h(
        "div.line",
        null,
        h("code.grow", null, own.id),
        own.version === null
          ? pill("loading", "warn")
          : pill(`v${own.version}`, own.version === status.released_version ? "good" : "warn"),
      ),
      others.length > 0 &&
        h("p.note", null, `also holds ${others.map((version) => `v${version}`).join(", ")}`),
      own.error && h("p.error", null, `Refused version ${own.failed_version}: ${own.error}`),
    );
  };
  return [
    heading("Replicas", `${status.replicas.length} alive`),
    h("ul.rows", null, status.replicas.map(row)),
  ];
}

export function nextBatch({ ready, batch_size: size }) {
  return ready < size ? `next batch ${count(ready)} of ${count(size)}` : `${count(ready)} more are ready`;
}

function tile(name, value, note) {
  return h("div.card", null, h("dt", null, name), h("dd.figure", null, value), h("dd.note", null, note));
}

function withCode(text) {
  return text.split("`").map((part, at) => (at % 2 ? h("code", null, part) : part));
}
