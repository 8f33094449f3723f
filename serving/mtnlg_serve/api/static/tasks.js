// The tabs that wait for one reply.

import { call } from "./client.js";
import { element } from "./dom.js";
import { duration, panel } from "./panel.js";

export function setUpAnswer(form) {
  // An encoder has only the passage's words to answer with.
  document.addEventListener("model", ({ detail }) => {
    form.querySelector(".check").hidden = !detail.tasks.includes("completions");
  });
  const read = ({ context, question, extractive }) => ({
    context: context.value,
    question: question.value,
    extractive: extractive.checked,
  });
  task(form, read, ({ answer, start, end }, { context }) => {
    const found = Number.isInteger(start);
    const passage = marked(context, found ? [{ start, end, text: answer }] : []);
    return [
      section("Answer", headline(answer)),
      section(found ? "In the passage" : "These words are not in the passage", passage),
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
    const rows = probabilities.map((p, i) => [choices[i], p, percent(p)]);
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

export function setUpClassify(form) {
  const read = ({ text, second }) => ({ texts: [text.value], second_texts: second.value ? [second.value] : undefined });
  task(form, read, ({ labels, results: [{ index, label, score, probabilities }] }) => {
    if (!probabilities.length) return [section("Score", headline(score.toFixed(3)))];
    const rows = probabilities.map((p, i) => [labels[i], p, percent(p)]);
    return [section("Likeliest", headline(label)), section("Probabilities", bars(rows, index))];
  });
}

export function setUpFillMask(form) {
  const read = ({ text, top_k }) => ({ texts: [text.value], top_k: Number(top_k.value) });
  task(form, read, ({ results: [{ masks }] }, { texts: [text] }) => {
    const filled = masks.map(({ start, end, candidates }) => ({ start, end, text: candidates[0].token }));
    const lists = masks.map(({ candidates }, i) => {
      const rows = candidates.map(({ token, probability }) => [token, probability, percent(probability)]);
      return section(`Mask ${i + 1}`, bars(rows, 0));
    });
    return [section("Likeliest", marked(text, filled)), ...lists];
  });
}

export function setUpEmbeddings(form) {
  const read = ({ query, texts }) => ({ input: [query.value, ...lines(texts)] });
  const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
  task(form, read, ({ data }, { input }) => {
    const [query, ...others] = data.map(({ embedding }) => embedding);
    const cosines = others.map((other) => dot(query, other) / Math.sqrt(dot(query, query) * dot(other, other)));
    const ranked = cosines.map((cosine, i) => [input[i + 1], cosine]).sort(([, a], [, b]) => b - a);
    const rows = ranked.map(([text, cosine]) => [text, Math.max(cosine, 0), cosine.toFixed(3)]);
    return [section(`Cosine similarity, in ${query.length} dimensions`, bars(rows, 0))];
  });
}

/** Posts `read(fields)` to the route of the form's name, and shows the nodes of `render(reply, request)`. */
function task(form, read, render) {
  panel(form, async ({ fields, result, signal, meter }) => {
    const [request, started] = [read(fields), performance.now()];
    result.replaceChildren();
    result.append(...render(await call(`v1/${form.id}`, request, signal), request));
    result.querySelector("mark")?.scrollIntoView({ block: "nearest" });
    meter({ time: duration(performance.now() - started) });
  });
}

const lines = (field) => field.value.split("\n").map((line) => line.trim()).filter(Boolean);
const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const section = (title, content) => element("section", "", element("h3", "", title), content);
const headline = (text) => (text ? element("p", "headline", text) : element("p", "given", "The model gave none."));

/** A paragraph of `whole`, with each span's `text` marked in its place. */
function marked(whole, spans) {
  const points = Array.from(whole); // Offsets count code points; a string's own indices count UTF-16 units.
  const after = (i, end) => points.slice(spans[i]?.end ?? 0, end).join("");
  const parts = spans.flatMap(({ start, text }, i) => [after(i - 1, start), element("mark", "", text)]);
  return element("p", "prose", ...parts, after(spans.length - 1));
}

function bars(rows, best) {
  const items = rows.map(([name, fraction, value], index) => {
    const fill = element("div", "fill");
    fill.style.width = `${100 * fraction}%`;
    const parts = [element("span", "name", name), element("span", "value", value), element("div", "track", fill)];
    return element("li", index === best ? "best" : "", ...parts);
  });
  return element("ol", "bars", ...items);
}
