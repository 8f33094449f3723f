// What every tab shares: running, stopping, errors and the row of statistics.

import { connect } from "./connection.js";
import { element, showMessage, template } from "./dom.js";
import { explain, findProblem } from "./problems.js";
import { reveal } from "./view.js";

const isAboutConnection = ({ status, code }) => [0, 401, 502, 503, 504].includes(status) || code === "unavailable";

/**
 * Makes the form run `action({ form, fields, result, signal, meter })` when it is submitted.
 * Returns a function that stops any run and empties the output.
 */
export function panel(form, action) {
  const result = form.querySelector(".result");
  form.querySelector(".actions").append(template("actions"));
  result.after(template("outcome"));
  result.tabIndex = -1;
  const [error, footer, stats] = [".error", "footer", ".meter"].map((each) => form.querySelector(each));
  const fields = form.elements;
  fields.run.textContent = form.dataset.action;
  let running, finished, errorEndsOnRecovery;

  function meter(values) {
    const shown = Object.entries(values).filter(([, value]) => value !== undefined);
    stats.replaceChildren(
      ...shown.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))),
    );
    footer.hidden = !shown.length && !running;
  }

  /** Beneath the control that it is about, or else in the output. With no problem, it hides the last one. */
  function showProblem({ message, control } = {}) {
    for (const each of fields) each.ariaInvalid = each === control ? "true" : null;
    (control?.closest(".input > *") ?? result).after(error);
    showMessage(error, message);
    errorEndsOnRecovery = false;
  }

  // Stop has a place of its own, so that a second press of Run cannot land on it.
  function setRunning(controller) {
    running = controller;
    if (document.activeElement === fields.halt) result.focus({ preventScroll: true });
    fields.halt.hidden = !running;
    footer.hidden = !stats.childElementCount && !running;
    form.classList.toggle("busy", Boolean(running));
    fields.run.ariaDisabled = result.ariaBusy = Boolean(running);
  }

  async function run() {
    const problem = findProblem(form);
    showProblem(problem);
    if (problem) {
      problem.control.focus({ preventScroll: true });
      return reveal(form);
    }
    setRunning(new AbortController());
    meter({});
    const { signal } = running;
    try {
      const done = action({ form, fields, result, signal, meter });
      reveal(form);
      await done;
    } catch (failure) {
      if (signal.aborted) return;
      showProblem(explain(form, failure));
      errorEndsOnRecovery = isAboutConnection(failure);
      if (errorEndsOnRecovery) connect();
    } finally {
      setRunning(null);
    }
    // A stream has kept itself in view, unless its reader scrolled away.
    if (!error.hidden || !result.querySelector(".written")) reveal(form);
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) finished = run();
  });
  fields.halt.addEventListener("click", () => running?.abort());
  ignoreSecondClicks(form);
  form.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      if (!event.repeat) form.requestSubmit();
    }
  });
  form.addEventListener("input", ({ target }) => target.ariaInvalid && showProblem());
  document.addEventListener("model", () => showProblem());
  document.addEventListener("recovered", () => errorEndsOnRecovery && showProblem());
  form.querySelectorAll(".slider").forEach(setUpSlider);

  return async () => {
    running?.abort();
    await finished;
    result.replaceChildren();
    showProblem();
    meter({});
  };
}

/** A click on a button may end a run or scroll the page, so the second of a double-click could press or select anything. */
function ignoreSecondClicks(form) {
  let beganOnButton = false;
  function filter(event) {
    if (event.detail <= 1) {
      beganOnButton = form.contains(event.target.closest("button"));
    } else if (beganOnButton) {
      event.preventDefault();
      event.stopPropagation();
    }
  }
  for (const type of ["mousedown", "click"]) document.addEventListener(type, filter, { capture: true });
}

function setUpSlider(slider) {
  const [input, output] = [slider.querySelector("input"), slider.querySelector("output")];
  const show = () => (output.value = input.value);
  slider.htmlFor = input.id = `${input.form.id}-${input.name}`; // Or the label would name the output, which comes first.
  input.addEventListener("input", show);
  addEventListener("pageshow", show); // Back and Forward restore its value with no event.
  show();
}

export function duration(milliseconds) {
  return milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;
}
