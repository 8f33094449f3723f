// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

let apiKey = ""; // In memory only: a reload forgets it.

export function useKey(key) {
  apiKey = key;
}

export async function call(path, body, signal) {
  return (await send(path, body, signal)).json();
}

/** Yields the JSON of each server-sent event. */
export async function* stream(path, body, signal) {
  const response = await send(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection broke before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message);
      yield event;
    }
  }
}

async function send(path, body, signal) {
  const headers = apiKey ? { authorization: `Bearer ${apiKey}` } : {};
  if (body) headers["content-type"] = "application/json";
  const request = new Request(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  const response = await fetch(request).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new ApiError(reply?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}
