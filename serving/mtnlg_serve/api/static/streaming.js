// The two tabs that stream: completion and chat.

import { stream } from "./client.js";
import { element, template } from "./dom.js";
import { duration, panel } from "./panel.js";
import { follow } from "./view.js";

const FINISH_LABELS = { stop: "Finished", length: "Token limit" };
const COMPLETION_TOKENS = 160;
// An event may hold several tokens, so the server does the counting.
const WITH_USAGE = { stream_options: { include_usage: true, continuous_usage_stats: true } };

export function setUpCompletion(form) {
  form.querySelector(".sampling").append(template("sampling"));
  // The server refuses a reply that might not fit, so a small model gets a smaller default.
  document.addEventListener("model", ({ detail }) => {
    form.elements.max_tokens.defaultValue = Math.min(COMPLETION_TOKENS, Math.ceil(detail.max_model_len / 4));
  });
  panel(form, async (run) => {
    const [prompt, output] = [run.fields.prompt.value, element("span", "written")];
    run.result.replaceChildren(element("p", "prose", element("span", "given", prompt), output));
    try {
      await streamReply(run, "v1/completions", { prompt }, ({ text }) => output.append(text));
    } catch (failure) {
      if (!output.textContent) run.result.replaceChildren(); // The prompt alone would look like a reply.
      throw failure;
    }
  });
}

export function setUpChat(form) {
  form.querySelector(".sampling").append(template("sampling"));
  const { message, system, clear, max_tokens: limit } = form.elements;
  Object.assign(limit, { required: false, placeholder: "None" }); // A reply ends by itself, and thinking can be long.
  let turns = [];

  const empty = panel(form, async (run) => {
    const [question, reply] = [{ role: "user", content: message.value }, new ChatReply()];
    const messages = [...(system.value.trim() ? [{ role: "system", content: system.value }] : []), ...turns, question];
    const asked = element("p", "message user", question.content);
    run.result.append(asked, reply.bubble);
    message.value = "";
    let finished = false;
    try {
      await streamReply(run, "v1/chat/completions", { messages }, ({ delta }) => reply.add(delta));
      finished = true;
    } finally {
      if (finished || reply.hasBegun) {
        turns.push(question, { role: "assistant", content: reply.answer.textContent });
      } else {
        // The message goes back to its field, before anything that was typed since.
        for (const bubble of [asked, reply.bubble]) bubble.remove();
        message.value = [question.content, message.value].filter(Boolean).join("\n");
      }
    }
  });
  message.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      event.stopPropagation();
      if (!event.repeat) form.requestSubmit();
    }
  });
  clear.addEventListener("click", async () => {
    await empty();
    turns = [];
    message.focus();
  });
}

/** The answer's bubble, and above it any thinking, which folds away when the answer begins. */
class ChatReply {
  answer = element("span", "written");
  bubble = element("p", "message assistant", this.answer);
  #thoughts = element("p", "");
  #thinking = element("details", "thinking", element("summary", "", "Thinking"), this.#thoughts);
  #foldsItself = true;

  constructor() {
    this.#thinking.open = true;
    this.#thinking.firstChild.addEventListener("click", () => (this.#foldsItself = false));
  }

  get hasBegun() {
    return this.#thoughts.hasChildNodes() || this.answer.hasChildNodes();
  }

  add({ reasoning_content: thought, content }) {
    if (thought) {
      if (!this.#thinking.isConnected) this.bubble.before(this.#thinking);
      this.#thoughts.append(thought);
    }
    if (content) {
      if (this.#foldsItself) this.#thinking.open = false;
      this.answer.append(content);
    }
  }
}

function readSampling(fields) {
  const numbers = ["temperature", "top_p", "top_k", "max_tokens", "seed"].filter((name) => fields[name].value);
  const options = Object.fromEntries(numbers.map((name) => [name, Number(fields[name].value)]));
  if (fields.stop.value) options.stop = [fields.stop.value.replaceAll("\\n", "\n")];
  return options;
}

/** Streams a reply, and calls `show` with the choice of each event. */
async function streamReply({ form, fields, result, signal, meter }, path, body, show) {
  const [started, unpainted] = [performance.now(), []];
  let tokens = 0;
  let first, latest, ending, frame;

  // Once a frame: a layout for each event would fall behind a fast model.
  function paint() {
    cancelAnimationFrame(frame);
    frame = null;
    const speed = first && {
      "tokens/s": latest > first.time ? ((1000 * (tokens - first.tokens)) / (latest - first.time)).toFixed(1) : "–",
      tokens,
      "first token": duration(first.time - started),
    };
    follow(form, () => {
      unpainted.splice(0).forEach(show);
      result.normalize(); // One text node, not one for each token.
      meter({ ...speed, ending: signal.aborted ? "Stopped" : ending });
    });
  }

  try {
    for await (const { choices, usage } of stream(path, { ...body, ...readSampling(fields), ...WITH_USAGE }, signal)) {
      for (const choice of choices) {
        unpainted.push(choice);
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
