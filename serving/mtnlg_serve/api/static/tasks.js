// The tabs that wait for one reply.

import { call } from "./client.js";
import { count, element } from "./dom.js";
import { duration, panel } from "./panel.js";

const WORD_PIECE = /^##(?=.)/; // How a vocabulary spells the rest of the word before.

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
    if (!answer) return [section("Answer", headline(answer))];
    const title = found ? "In the passage" : "These words are not in the passage";
    return [section("Answer", headline(answer)), passage(title, context, found ? [{ start, end, text: answer }] : [])];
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
  task(form, read, ({ answer, steps, votes, reached }, { samples }) => {
    const counted = Object.entries(votes).sort(([, a], [, b]) => b - a);
    const rows = counted.map(([name, n]) => [name || "No answer", n / samples, `${n} of ${samples}`]);
    const winner = counted.findIndex(([name]) => name === answer);
    const solution = element("ul", "steps", ...steps.map((step) => element("li", "", step)));
    const doubt = element("p", "note", "No solution reached this answer. It is only the likeliest one after their steps.");
    return [
      section("Answer", headline(answer), ...(reached || !answer ? [] : [doubt])),
      section("Votes", bars(rows, winner)),
      section(reached ? "One solution that reached it" : "One of the solutions", solution),
    ];
  });
}

export function setUpSummarize(form) {
  const read = ({ text }) => ({ text: text.value });
  task(form, read, ({ summary }) => [section("Summary", summary ? element("p", "prose", summary) : headline(""))]);
}

export function setUpRerank(form) {
  const read = ({ query, documents }) => ({ query: query.value, documents: lines(documents) });
  task(form, read, ({ results }, { documents }) => {
    // Some models give probabilities, and others logits.
    const areLogits = results.some(({ relevance_score: score }) => score < 0 || score > 1);
    const length = (score) => (areLogits ? 1 / (1 + Math.exp(-score)) : score);
    const rows = results.map(({ index, relevance_score: score }) => [documents[index], length(score), score.toFixed(3)]);
    return [...cutNote(results), section("Relevance", bars(rows, 0))];
  });
}

export function setUpClassify(form) {
  const read = ({ text, second }) => ({
    texts: [text.value],
    second_texts: second.value.trim() ? [second.value] : undefined,
  });
  task(form, read, ({ labels, results }) => {
    const [{ index, label, score, probabilities }] = results;
    if (!probabilities.length) return [section("Score", headline(score.toFixed(3))), ...cutNote(results)];
    const rows = probabilities.map((p, i) => [labels[i], p, percent(p)]);
    return [section("Likeliest", headline(label)), ...cutNote(results), section("Probabilities", bars(rows, index))];
  });
}

export function setUpEntities(form) {
  const read = ({ text }) => ({ texts: [text.value] });
  task(form, read, ({ results: [{ entities }] }, { texts: [text] }) => {
    if (!entities.length) return [section("Entities", headline(""))];
    // Tokens that share a character, as the bytes of an emoji do, can give entities that overlap.
    const apart = entities.filter(({ start }, i) => !i || start >= entities[i - 1].end);
    const marked = passage("In the text", text, apart.map(({ start, end, word }) => ({ start, end, text: word })));
    const rows = entities.map(({ entity_group: kind, word, score }) => [word, score, `${kind}, ${percent(score)}`]);
    return [marked, section("Entities", bars(rows))];
  });
}

export function setUpFillMask(form) {
  let mask = "[MASK]";
  document.addEventListener("model", ({ detail: { mask_token: own } }) => {
    if (!own || own === mask) return;
    const [field, label] = [form.elements.text, form.elements.text.closest("label").firstChild];
    [field.value, label.data] = [field.value, label.data].map((text) => text.split(mask).join(own));
    mask = own;
  });
  const read = ({ text, top_k }) => ({ texts: [text.value], top_k: Number(top_k.value) });
  task(form, read, ({ results: [{ masks }] }, { texts: [text] }) => {
    const points = Array.from(text);
    const filled = masks.map(({ start, end, candidates: [best] }) => {
      while (WORD_PIECE.test(best.token) && points[start - 1] === " ") start--;
      return { start, end, text: best.text.trim() };
    });
    const lists = masks.map(({ candidates }, i) => {
      const rows = candidates.map((each) => [spelt(each), each.probability, percent(each.probability)]);
      return section(`Mask ${i + 1}`, bars(rows, 0));
    });
    return [passage("Likeliest", text, filled), ...lists];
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
    return [...cutNote(data), section(`Cosine similarity, in ${query.length} dimensions`, bars(rows, 0))];
  });
}

/** Posts `read(fields)` to the route of the form's name, and shows the nodes of `render(reply, request)`. */
function task(form, read, render) {
  panel(form, async ({ fields, result, signal, meter }) => {
    const [request, started] = [read(fields), performance.now()];
    result.replaceChildren();
    result.append(...render(await call(`v1/${form.id}`, request, signal), request));
    meter({ time: duration(performance.now() - started) });
  });
}

const lines = (field) => field.value.split("\n").map((line) => line.trim()).filter(Boolean);
const spelt = ({ token, text }) => (WORD_PIECE.test(token) ? `…${text}` : text.trim() || token);
const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const section = (title, ...content) => element("section", "", element("h3", "", title), ...content);
const headline = (text) => (text ? element("p", "headline", text) : element("p", "note", "The model gave none."));

function cutNote(results) {
  const dropped = results.reduce((sum, each) => sum + each.dropped_tokens, 0);
  return dropped ? [element("p", "note", `The model cannot read so much, and left out ${count(dropped, "token")}.`)] : [];
}

/** A section that shows `whole`, with each span's `text` marked in its place. */
function passage(title, whole, spans) {
  const points = Array.from(whole); // Offsets count code points; a string's own indices count UTF-16 units.
  const after = (i, end) => points.slice(spans[i]?.end ?? 0, end).join("");
  const parts = spans.flatMap(({ start, text }, i) => [after(i - 1, start), element("mark", "", text)]);
  const text = element("p", "prose", ...parts, after(spans.length - 1));
  return element("section", "passage", element("h3", "", title), text);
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
