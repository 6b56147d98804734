// Requests to our own server. Addresses are relative, so that a proxy may put us under a path.

import { sentence } from "./format.js";

const KEY = "crynux-launch-key";
const ADVICE = { context_length_exceeded: " Shorten the message, or start a new chat." };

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

/** Its message is ours or the server's, and never the browser's. */
export class RequestError extends Error {
  /** `status` is the HTTP status, or null if the connection failed. */
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }

  /** Whether it describes the server at that moment, and not the request. */
  get isTemporary() {
    return [null, 401, 429, 502, 503, 504].includes(this.status);
  }
}

function failWith(message, status) {
  throw new RequestError(message, status);
}

const describe = ({ message, code }) => sentence(message) + (ADVICE[code] ?? "");
const brokeOff = () => failWith("The connection to the server was lost.");

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return failWith("The server's answer could not be read.", 200);
  }
}

/** With a `body` it is a POST of JSON. */
async function request(path, signal, body) {
  const headers = hasKey() ? { authorization: `Bearer ${key}` } : {};
  if (body) headers["content-type"] = "application/json";
  const options = { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => failWith("The server does not answer."));
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) failWith("The server did not accept the API key.", status);
  const error = (await response.json().catch(() => null))?.error;
  if (typeof error?.message === "string") failWith(describe(error), status);
  return failWith(`The server, or a proxy in front of it, answered with error ${status}.`, status);
}

export async function requestJson(path, signal, body) {
  return parse(await (await request(path, signal, body)).text().catch(brokeOff));
}

/** The JSON of each server-sent event, up to `[DONE]`. */
export async function* requestEvents(path, signal, body) {
  const response = await request(path, signal, body);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(brokeOff);
    if (done) brokeOff();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = parse(data);
      if (event.error) failWith(describe(event.error), 500);
      yield event;
    }
  }
}
