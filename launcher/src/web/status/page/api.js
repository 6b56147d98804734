// Requests to our own server. Addresses are relative, so that a proxy may put us under a path.

const KEY = "crynux-launch-key";

/** A browser that blocks storage keeps the key only until a reload. */
function inStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = inStorage((storage) => storage.getItem(KEY));

export const hasKey = () => key !== null;

export function setKey(text) {
  // A header holds only ASCII, and anything else is a wrong key rather than a failed request.
  key = text.trim().replace(/[^ -~]/g, "?");
  inStorage((storage) => storage.setItem(KEY, key));
}

/** The server has answered, with an error. */
export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** With a `body` it is a POST of JSON. */
export async function request(path, signal, body) {
  const headers = hasKey() ? { authorization: `Bearer ${key}` } : {};
  if (body) headers["content-type"] = "application/json";
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const failure = await response.json().catch(() => null);
  throw new HttpError(response.status, failure?.error?.message ?? `HTTP ${response.status}`);
}

/** The JSON of each server-sent event, up to `[DONE]`. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("the answer broke off");
}
