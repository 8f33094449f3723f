// The two tabs that stream: completion and chat.

import { stream } from "./client.js";
import { element, template } from "./dom.js";
import { duration, panel } from "./panel.js";

const FINISH_LABELS = { stop: "Finished", length: "Token limit" };
// An event may hold several tokens, so the server does the counting.
const WITH_USAGE = { stream_options: { include_usage: true, continuous_usage_stats: true } };

export function setUpCompletion(form) {
  addSampling(form);
  panel(form, (run) => {
    const [prompt, output] = [run.fields.prompt.value, element("span", "written")];
    run.result.replaceChildren(element("p", "prose", element("span", "given", prompt), output));
    return streamReply(run, output, "v1/completions", { prompt }, (choice) => choice.text);
  });
}

export function setUpChat(form) {
  const { message, system, clear } = form.elements;
  let history = [];
  addSampling(form);
  panel(form, async (run) => {
    const [turns, question, output] = [history, { role: "user", content: message.value }, element("span", "written")];
    const bubbles = [element("p", "message user", question.content), element("p", "message assistant", output)];
    const messages = [...(system.value ? [{ role: "system", content: system.value }] : []), ...turns, question];
    run.result.append(...bubbles);
    run.result.scrollTop = run.result.scrollHeight;
    message.value = "";
    let finished = false;
    try {
      await streamReply(run, output, "v1/chat/completions", { messages }, (choice) => choice.delta.content);
      finished = true;
    } finally {
      if (finished || output.textContent) {
        turns.push(question, { role: "assistant", content: output.textContent });
      } else {
        for (const bubble of bubbles) bubble.remove();
        message.value ||= question.content;
      }
    }
  });
  message.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      event.stopPropagation();
      form.requestSubmit();
    }
  });
  clear.addEventListener("click", () => {
    form.elements.halt.click();
    history = [];
    form.querySelector(".result").replaceChildren();
    message.focus();
  });
}

function addSampling(form) {
  form.querySelector(".sampling").append(template("sampling"));
  // The server refuses a reply that might not fit, so a small model gets a smaller default.
  const limit = form.elements.max_tokens;
  document.addEventListener("model", ({ detail }) => {
    limit.defaultValue = Math.min(limit.defaultValue, Math.ceil(detail.max_model_len / 4));
  });
}

function readSampling(fields) {
  const numbers = ["temperature", "top_p", "top_k", "max_tokens", "seed"].filter((name) => fields[name].value);
  const options = Object.fromEntries(numbers.map((name) => [name, Number(fields[name].value)]));
  if (fields.stop.value) options.stop = [fields.stop.value.replaceAll("\\n", "\n")];
  return options;
}

/** Streams a reply into `output`. */
async function streamReply({ fields, result, signal, meter }, output, path, body, read) {
  const started = performance.now();
  let [unpainted, tokens] = ["", 0];
  let first, latest, ending, frame;

  // Once a frame: a layout for each event would fall behind a fast model.
  function paint() {
    cancelAnimationFrame(frame);
    frame = null;
    const following = result.scrollHeight - result.scrollTop - result.clientHeight < 40;
    output.append(unpainted);
    unpainted = "";
    const speed = first && {
      "tokens/s": latest > first.time ? ((1000 * (tokens - first.tokens)) / (latest - first.time)).toFixed(1) : "–",
      tokens,
      "first token": duration(first.time - started),
    };
    meter({ ...speed, ending: signal.aborted ? "Stopped" : ending });
    if (following) result.scrollTop = result.scrollHeight;
  }

  try {
    for await (const { choices, usage } of stream(path, { ...body, ...readSampling(fields), ...WITH_USAGE }, signal)) {
      for (const choice of choices) {
        unpainted += read(choice) ?? "";
        ending = FINISH_LABELS[choice.finish_reason];
      }
      if (usage.completion_tokens > tokens) {
        latest = performance.now();
        tokens = usage.completion_tokens;
        first ??= { time: latest, tokens };
      }
      frame ??= requestAnimationFrame(paint);
    }
  } finally {
    paint();
  }
}
