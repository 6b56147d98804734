// Polls /status, and hands each panel its part.

import { HttpError, hasKey, request, setKey } from "./api.js";
import { byId, setText } from "./dom.js";
import { duration } from "./format.js";
import { showMachine } from "./machine.js";
import { showPlan } from "./plan.js";
import { showRouting } from "./routing.js";
import { showTasks } from "./tasks.js";
import { offerModels } from "./try.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 8000;

const STATES = {
  idle: ["Idle", ""],
  starting: ["Loading", "busy"],
  serving: ["Serving", "good"],
  swapping: ["Changing model", "busy"],
  vacant: ["No model", "warn"],
  failing: ["No model can be loaded", "bad"],
  recovering: ["Recovering", "warn"],
  draining: ["Draining", "warn"],
  unresponsive: ["Not answering", "bad"],
  halted: ["Halted", "bad"],
};

function showState(label, tone, notice = "") {
  setText("state", label);
  byId("state").className = `badge ${tone}`;
  document.title = `${label} · crynux-launch`;
  setText("notice", notice);
  byId("notice").hidden = !notice;
  byId("dashboard").classList.toggle("stale", Boolean(notice));
}

function show(status) {
  showState(...(STATES[status.state] ?? [status.state, ""]));
  setText("about", `${status.version} · up ${duration(Math.max(1, status.uptime_seconds))}`);
  showMachine(status);
  showPlan(status);
  showRouting(status.routing);
  showTasks(status.tasks);
  offerModels(status.models, status.image_models);
  byId("dashboard").hidden = false;
}

/** Resolves once a key has been entered. */
function askForKey() {
  showState("Locked", "");
  setText("key-hint", hasKey() ? "That key is wrong." : "This server was started with --api-key.");
  byId("dashboard").hidden = true;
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

/** A hidden tab does not poll. */
async function nextPoll() {
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  while (document.hidden) {
    await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
  }
}

for (;;) {
  let status = null;
  try {
    status = await (await request("status", AbortSignal.timeout(TIMEOUT_MS))).json();
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    const why = error instanceof HttpError ? `answers: ${error.message}` : "does not answer";
    showState("Offline", "bad", `The server ${why}. Trying again.`);
  }
  if (status) show(status);
  await nextPoll();
}
