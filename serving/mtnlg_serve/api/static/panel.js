// What every tab shares: running, stopping, errors and the row of statistics.

import { connect } from "./connection.js";
import { element, showMessage, template } from "./dom.js";

const CONNECTION_STATUSES = [0, 401, 503];

/** Makes the form run `action({ fields, result, signal, meter })` when it is submitted. */
export function panel(form, action) {
  const result = form.querySelector(".result");
  form.querySelector(".actions").append(template("actions"));
  result.after(template("outcome"));
  const [error, stats] = [form.querySelector(".error"), form.querySelector(".meter")];
  const fields = form.elements;
  fields.run.textContent = form.dataset.action;
  let running = null;

  function meter(values) {
    const shown = Object.entries(values).filter(([, value]) => value !== undefined);
    stats.replaceChildren(
      ...shown.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))),
    );
    stats.hidden = !shown.length;
  }

  function setRunning(controller) {
    running = controller;
    const [from, to] = running ? [fields.run, fields.halt] : [fields.halt, fields.run];
    const focused = document.activeElement === from;
    [from.hidden, to.hidden] = [true, false];
    if (focused) to.focus({ preventScroll: true });
    form.classList.toggle("busy", Boolean(running));
    result.ariaBusy = Boolean(running);
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return;
    setRunning(new AbortController());
    showMessage(error, "");
    meter({});
    form.querySelector(".output").scrollIntoView({ block: "nearest" });
    try {
      await action({ fields, result, signal: running.signal, meter });
    } catch (failure) {
      if (running.signal.aborted) return;
      showMessage(error, failure.message);
      if (CONNECTION_STATUSES.includes(failure.status)) connect();
    } finally {
      setRunning(null);
    }
  });
  fields.halt.addEventListener("click", () => running?.abort());
  form.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      form.requestSubmit();
    }
  });

  for (const slider of form.querySelectorAll(".slider")) {
    const [input, output] = [slider.querySelector("input"), slider.querySelector("output")];
    slider.htmlFor = input.id = `${form.id}-${input.name}`; // Or the label would name the output, which comes first.
    output.value = input.value;
    input.addEventListener("input", () => (output.value = input.value));
  }
}

export function duration(milliseconds) {
  return milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;
}
