// The dialog that asks before the release is changed.

import { h, render } from "./dom.js";

/** Resolves to null if it is cancelled, and else to whether the `option`, which starts ticked, still is. */
export function ask({ question, warning, consequence, option, verb }) {
  const dialog = document.getElementById("confirm");
  render(dialog); // so that no tick is left from the last question
  render(
    dialog,
    h("h2", { id: "question" }, question),
    h(
      "div",
      { id: "consequence" },
      warning && h("p.banner.warn", null, warning),
      h("p", null, consequence.filter(Boolean).join(" ")),
    ),
    option &&
      h(
        "label.option",
        null,
        h("input", { type: "checkbox", checked: true }),
        h("span", null, h("b", null, option.name), h("span.note", null, option.meaning)),
      ),
    h(
      "div.buttons",
      null,
      h("button", { id: "cancel", autofocus: true, onclick: () => dialog.close() }, "Cancel"),
      h("button.primary", { id: "proceed", onclick: () => dialog.close("yes") }, verb),
    ),
  );
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      const isTicked = Boolean(dialog.querySelector("input")?.checked);
      resolve(dialog.returnValue === "yes" ? { isTicked } : null);
    };
  });
}
