// The four tabs that wait for one reply.

import { call } from "./client.js";
import { element } from "./dom.js";
import { duration, panel } from "./panel.js";

export function setUpAnswer(form) {
  const read = ({ context, question, extractive }) => ({
    context: context.value,
    question: question.value,
    extractive: extractive.checked,
  });
  task(form, read, ({ answer, start, end }, { context }) => {
    const found = Number.isInteger(start);
    const points = Array.from(context); // Offsets count code points; a string's own indices count UTF-16 units.
    const part = (from, to) => points.slice(from, to).join("");
    const passage = found ? [part(0, start), element("mark", "", part(start, end)), part(end)] : [context];
    return [
      section("Answer", headline(answer)),
      section(found ? "In the passage" : "These words are not in the passage", element("p", "prose", ...passage)),
    ];
  });
}

export function setUpChoose(form) {
  const read = ({ prompt, choices, normalize }) => ({
    prompt: prompt.value,
    choices: lines(choices),
    normalize: normalize.value,
  });
  task(form, read, ({ index, probabilities }, { choices }) => {
    const rows = probabilities.map((share, place) => [choices[place], share, `${(100 * share).toFixed(1)}%`]);
    return [section("Likeliest", headline(choices[index])), section("Probabilities", bars(rows, index))];
  });
}

export function setUpReason(form) {
  const read = ({ question, choices, samples }) => ({
    question: question.value,
    choices: lines(choices).length ? lines(choices) : undefined,
    samples: Number(samples.value),
  });
  task(form, read, ({ answer, steps, votes }, { samples }) => {
    const counted = Object.entries(votes).sort(([, a], [, b]) => b - a);
    const rows = counted.map(([name, count]) => [name, count / samples, `${count} of ${samples}`]);
    const winner = counted.findIndex(([name]) => name === answer);
    return [
      section("Answer", headline(answer)),
      section("Votes", bars(rows, winner)),
      section("One solution that reached it", element("ul", "steps", ...steps.map((step) => element("li", "", step)))),
    ];
  });
}

export function setUpSummarize(form) {
  const read = ({ text }) => ({ text: text.value });
  task(form, read, ({ summary }) => [section("Summary", element("p", "prose", summary))]);
}

/** Posts `read(fields)` to the route of the form's name, and shows the nodes of `draw(reply, request)`. */
function task(form, read, draw) {
  panel(form, async ({ fields, result, signal, meter }) => {
    const [request, started] = [read(fields), performance.now()];
    result.replaceChildren();
    result.append(...draw(await call(`v1/${form.id}`, request, signal), request));
    result.querySelector("mark")?.scrollIntoView({ block: "nearest" });
    meter({ time: duration(performance.now() - started) });
  });
}

const lines = (field) => field.value.split("\n").map((line) => line.trim()).filter(Boolean);
const section = (title, content) => element("section", "", element("h3", "", title), content);
const headline = (text) => (text ? element("p", "headline", text) : element("p", "given", "The model gave none."));

function bars(rows, best) {
  const items = rows.map(([name, share, value], index) => {
    const fill = element("div", "fill");
    fill.style.width = `${100 * share}%`;
    const parts = [element("span", "name", name), element("span", "value", value), element("div", "track", fill)];
    return element("li", index === best ? "best" : "", ...parts);
  });
  return element("ol", "bars", ...items);
}
