// What the server is doing, in words: for the header, and for somebody who waits for an answer.

import { count, duration, integer } from "./format.js";

/** A pause in an answer needs no explanation until it is this long. */
const PAUSE_SECONDS = 2;

/** Each state's label, its tone, and what it means for a message. */
const STATES = {
  idle: ["Idle", "", "No model is loaded yet."],
  starting: ["Loading", "busy", "The model is loading. Messages wait for it."],
  serving: ["Serving", "good", ""],
  swapping: ["Changing model", "busy", "Another model is loading. Messages wait for it."],
  vacant: ["No model", "warn", "The last model could not be loaded."],
  failing: ["Cannot load", "bad", "No model can be loaded. The server keeps trying."],
  recovering: ["Recovering", "warn", "The server is recovering from a fault."],
  draining: ["Draining", "warn", "The server is shutting down, and takes no more messages."],
  unresponsive: ["Not answering", "bad", "The engine does not answer."],
  halted: ["Halted", "bad", "The engine has stopped for good."],
  // These two are the page's own.
  offline: ["Offline", "bad", "The server is offline."],
  locked: ["Locked", "", "The server asks for its API key."],
};

export function describeState({ state, replay }) {
  const [label, tone, meaning] = STATES[state] ?? [state, "", ""];
  return state === "serving" && replay
    ? { label: "Replaying", tone: "busy", meaning }
    : { label, tone, meaning };
}

export function describeReplay({ tasks, replayed_tokens: replayed, tokens }) {
  const progress = `${integer(replayed)} of ${count(tokens, "token")} computed again`;
  return `Replaying ${count(tasks, "interrupted task")}: ${progress}.`;
}

/** `pause` is how long an answer has been silent, in seconds, or null if none is awaited. */
export function describeWait(status, pause) {
  const { meaning, tone } = describeState(status);
  if (meaning) return { text: meaning, tone };
  if (pause === null || pause < PAUSE_SECONDS) return { text: "", tone: "" };
  if (status.replay) return { text: describeReplay(status.replay), tone: "busy" };
  if (status.replicas.includes("recovering"))
    return { text: "A replica is recovering from a fault.", tone: "warn" };
  if (status.replicas.some((state) => ["starting", "swapping"].includes(state)))
    return { text: "A replica is loading a model.", tone: "busy" };
  return { text: `Waiting for the model, ${duration(Math.floor(pause))} so far.`, tone: "busy" };
}
