// What an inference was given: a chat with its roles apart, a plain prompt, or an observation.

import { h, heading } from "./dom.js";
import { counted } from "./format.js";
import { sentPicture } from "./media.js";

const STYLED_ROLES = ["system", "developer", "user", "assistant", "tool"];

export function conversation(policy, entry) {
  if (entry.output === "action")
    return [
      heading("Observation", entry.steps > 1 && `the first of ${entry.steps} steps`),
      h("pre", null, JSON.stringify(entry.observation)),
      entry.candidates && folded("Candidates", JSON.stringify(entry.candidates)),
    ];
  const prompt = entry.prompt_text ?? entry.prompt;
  if (!entry.messages) return [heading("Prompt"), h("p.text", null, prompt || "(no prompt)")];
  const messages = entry.messages.map((own) =>
    message(own, (picture) => sentPicture(policy, entry.id, picture)),
  );
  return [
    heading("Conversation", counted(messages.length, "message")),
    h("ol.conversation", null, messages),
    entry.tools?.length > 0 &&
      folded(counted(entry.tools.length, "tool"), JSON.stringify(entry.tools, null, 2)),
    folded("As the model read it", prompt),
  ];
}

export function folded(title, text) {
  return h("details", { key: title }, h("summary", null, title), h("pre", null, text));
}

function message(own, picture) {
  const call = ({ name, arguments: given }) =>
    h("pre.call", null, h("span.note", null, "calls "), h("b", null, name), " ", given);
  return h(
    "li",
    { class: STYLED_ROLES.includes(own.role) && `from-${own.role}` },
    h("p.role", null, own.role, own.name && [" ", h("bdi.note", null, own.name)]),
    h(
      "div.content",
      null,
      own.reasoning && folded("Reasoning", own.reasoning),
      own.pictures?.length > 0 && h("div.pictures", null, own.pictures.map(picture)),
      own.content && h("p.text", { dir: "auto" }, own.content),
      own.tool_calls?.map(call),
    ),
  );
}
