// Keeps what a run shows on the screen, however small that is.

const NEAR_END = 40; // Pixels. A reader who has scrolled further up is left there.

/** Scrolls the form's error into view; or else its output, with the first mark or the latest words. */
export function reveal(form) {
  if (form.hidden) return revealLater(form);
  const [error, result, mark] = [".error:not([hidden])", ".result", "mark"].map((each) => form.querySelector(each));
  if (result.querySelector(".written")) result.scrollTop = result.scrollHeight;
  if (mark) {
    const [inner, outer] = [mark, mark.parentElement].map((node) => node.getBoundingClientRect());
    mark.parentElement.scrollTop += inner.top - outer.top - Math.max(outer.height - inner.height, 0) / 2;
  }
  const subject = error?.closest(".input") ? error.previousElementSibling : result.closest(".output");
  for (const node of [subject, error]) node?.scrollIntoView({ block: "nearest" });
}

/** Calls `change`, which lengthens the form's output, and follows its end unless the reader has scrolled away. */
export function follow(form, change) {
  const [result, output] = [form.querySelector(".result"), form.querySelector(".output")];
  const isAtEnd = result.scrollHeight - result.scrollTop - result.clientHeight < NEAR_END;
  const { top, bottom } = output.getBoundingClientRect();
  change();
  if (form.hidden) return revealLater(form);
  if (!isAtEnd) return;
  result.scrollTop = result.scrollHeight;
  if (top >= 0 && bottom <= innerHeight) output.scrollIntoView({ block: "nearest" });
}

const revealOpened = ({ target }) => reveal(target);
const revealLater = (form) => form.addEventListener("open", revealOpened, { once: true });
