// Keys that several forms share.

/** For a text box in which Enter sends, and Shift+Enter begins a line. While `isBusy`, its form's button stops. */
export function sendOnEnter(isBusy) {
  return (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!isBusy) event.target.form.requestSubmit();
  };
}
