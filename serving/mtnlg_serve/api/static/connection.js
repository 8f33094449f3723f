// The model's name and state in the header, and the API key form.

import { call, useKey } from "./client.js";
import { element, showMessage } from "./dom.js";

const RETRY_MS = 2000;
const status = document.getElementById("model");
const unlock = document.getElementById("unlock");
let retry;

unlock.addEventListener("submit", async (event) => {
  event.preventDefault();
  useKey(unlock.elements.key.value.trim());
  await connect();
  showMessage(unlock.querySelector(".error"), unlock.hidden ? "" : "The server did not accept this key.");
});

/** Asks for the model until the server answers or wants a key. */
export async function connect() {
  clearTimeout(retry);
  try {
    const [model] = (await call("v1/models")).data;
    status.replaceChildren(element("b", "", model.id), ` · ${model.max_model_len.toLocaleString("en")} tokens of context`);
    status.className = "ready";
    unlock.hidden = true;
    document.dispatchEvent(new CustomEvent("model", { detail: model }));
  } catch (error) {
    status.className = "";
    if (error.status === 401) {
      status.textContent = "Waiting for the API key";
      unlock.hidden = false;
      unlock.elements.key.focus();
    } else {
      status.textContent = error.message;
      retry = setTimeout(connect, RETRY_MS);
    }
  }
}
