// Says what is wrong in the page's own words: by its labels and buttons, not by the API's fields.
//
// A problem is `{ message, control }`. A control has the name of its field in the API, or else that as `data-param`.

import { currentModel } from "./connection.js";
import { count } from "./dom.js";

const STATUS_MESSAGES = {
  401: "The server needs its API key. Enter it at the top of the page.",
  413: "This is more text than the server takes at once. Shorten it.",
  429: "The server is too busy. Try again in a moment.",
};

/** The first problem that can be seen without asking the server, if there is one. */
export function findProblem(form) {
  for (const control of form.querySelectorAll("input, textarea")) {
    if (control.type === "number" && !control.validity.valid) {
      const [least, most] = [control.min, Number(control.max).toLocaleString("en")];
      const range = control.validity.rangeOverflow ? `at most ${most}` : `${least} or more`;
      return { control, message: `${nameOf(control)} must be a whole number, ${range}.` };
    }
    if (control.required && !control.value.trim()) return blank(control);
  }
}

/** The problem behind a failed call. */
export function explain(form, { status, code, param, message }) {
  const controls = [...form.elements];
  const control = param && controls.find((each) => (each.dataset.param ?? each.name) === param);
  if (code === "context_length_exceeded") return tooLong(form, control);
  if (status in STATUS_MESSAGES) return { message: STATUS_MESSAGES[status] };
  if (status !== 400 || !control) return { message };

  const [, most, unit] = message.match(/(?:at most|a call takes) ([\d,]+)(?: (character))?/) ?? [];
  if (most) {
    const limit = count(Number(most.replaceAll(",", "")), unit ?? "line");
    return { control, message: `${nameOf(control)} is too long: the server takes ${limit}. Shorten it.` };
  }
  if (message.includes("is blank")) return blank(control);
  // What is left reads well without the field's name, and without the index of the page's only text.
  const reason = message.replace(/^[\w.]+: /, "").replace(/^number 0 /, "it ");
  return { control, message: `${nameOf(control)}: ${reason}` };
}

function tooLong(form, named) {
  const { max_tokens: limit, message: chatMessage } = form.elements;
  const context = `this model's context of ${count(currentModel().max_model_len, "token")}`;
  const shorten = chatMessage ? "shorten the message, or press New chat" : "shorten the prompt";
  const subject = chatMessage ? "conversation" : "prompt";
  if (limit && named === limit) {
    const message = `The ${subject} and its reply might not fit in ${context}. Lower ${nameOf(limit)}, or ${shorten}.`;
    return { control: limit, message };
  }
  if (chatMessage) return { control: chatMessage, message: `The conversation does not fit in ${context}. To go on, ${shorten}.` };
  // Where several texts share the context, the server names any of them. The longest is the one to shorten.
  const texts = form.id === "answer" ? [form.elements.question] : [...form.querySelectorAll("textarea, [name=query]")];
  const control = texts.reduce((a, b) => (b.value.length > a.value.length ? b : a));
  return { control, message: `${nameOf(control)} does not fit in ${context}. Shorten it.` };
}

const blank = (control) => ({ control, message: `${nameOf(control)} is blank. Write something there.` });

/** A label's first words, in quotes: “Choices” for "Choices, one on each line". */
function nameOf(control) {
  const label = control.ariaLabel ?? control.closest("label").firstChild.data;
  return `“${label.split(",")[0].trim()}”`;
}
