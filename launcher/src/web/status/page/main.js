// Polls /status, and hands each panel its part.

import { hasKey, Refusal, request, setKey } from "./api.js";
import { byId, write } from "./dom.js";
import { duration } from "./format.js";
import { showMachine } from "./machine.js";
import { showPlan } from "./plan.js";
import { showTasks } from "./tasks.js";
import { offer } from "./try.js";

const INTERVAL_MS = 1000;
const PATIENCE_MS = 8000;

const STATES = {
  idle: ["Idle", ""],
  starting: ["Loading", "busy"],
  serving: ["Serving", "good"],
  swapping: ["Changing model", "busy"],
  vacant: ["No model", "wary"],
  failing: ["No model can be loaded", "bad"],
  recovering: ["Recovering", "wary"],
  draining: ["Draining", "wary"],
  unresponsive: ["Not answering", "bad"],
  halted: ["Halted", "bad"],
};

function showState(words, tone, notice = "") {
  write("state", words);
  byId("state").className = `badge ${tone}`;
  document.title = `${words} · crynux-launch`;
  write("notice", notice);
  byId("notice").hidden = !notice;
  byId("board").classList.toggle("stale", Boolean(notice));
}

function show(status) {
  showState(...(STATES[status.state] ?? [status.state, ""]));
  write("about", `${status.version} · up ${duration(Math.max(1, status.uptime_seconds))}`);
  showMachine(status);
  showPlan(status);
  showTasks(status.tasks);
  offer(status.models, status.image_models);
  byId("board").hidden = false;
}

/** Resolves once a key has been entered. */
function askForKey() {
  showState("Locked", "");
  write("key-hint", hasKey() ? "That key is wrong." : "This server was started with --api-key.");
  byId("board").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
  return new Promise((resolve) => {
    byId("unlock").onsubmit = (event) => {
      event.preventDefault();
      setKey(byId("key").value);
      byId("unlock").reset();
      byId("unlock").hidden = true;
      resolve();
    };
  });
}

/** A tab that nobody sees asks for nothing. */
async function nextTurn() {
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  while (document.hidden) {
    await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
  }
}

for (;;) {
  let status = null;
  try {
    status = await (await request("status", AbortSignal.timeout(PATIENCE_MS))).json();
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    const why = error instanceof Refusal ? `answers: ${error.message}` : "does not answer";
    showState("Offline", "bad", `The server ${why}. Trying again.`);
  }
  if (status) show(status);
  await nextTurn();
}
