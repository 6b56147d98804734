// Polls /status, and hands each panel its part.

import { describeState } from "./activity.js";
import { requestJson } from "./api.js";
import { offerModels, showChat } from "./chat.js";
import { byId, setNotice, setText } from "./dom.js";
import { showFault } from "./fault.js";
import { duration } from "./format.js";
import { askForKey, closeKeyForm } from "./key.js";
import { showMachine } from "./machine.js";
import { showPlans } from "./plan.js";
import { showRouting } from "./routing.js";
import { showTasks } from "./tasks.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 8000;

function showState(status, notice = "") {
  const { label, tone } = describeState(status);
  setText("state", label);
  byId("state").className = `badge ${tone}`;
  document.title = `${label} · crynux-launch`;
  setNotice("notice", notice, "bad");
  byId("dashboard").classList.toggle("stale", Boolean(notice));
  showChat(status);
}

function showPanels(hasDashboard, hasChat) {
  byId("dashboard").hidden = !hasDashboard;
  byId("chat").hidden = !hasChat;
  byId("views").hidden = !hasChat;
  document.body.classList.toggle("has-chat", hasChat);
}

function show(status) {
  offerModels(status.models, status.image_models);
  showState(status);
  setText("about", `${status.version} · up ${duration(Math.max(1, status.uptime_seconds))}`);
  showMachine(status);
  showPlans(status);
  showFault(status);
  showRouting(status.routing);
  showTasks(status);
  closeKeyForm();
  showPanels(true, status.models.length > 0);
}

/** A hidden tab does not poll. */
async function nextPoll() {
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  while (document.hidden) {
    await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
  }
}

// A narrow screen shows either the dashboard or the chat.
byId("views").addEventListener("click", ({ target }) => {
  if (!target.value) return;
  document.body.dataset.view = target.value;
  for (const button of byId("views").children) button.ariaPressed = button === target;
});

for (;;) {
  let status = null;
  try {
    status = await requestJson("status", AbortSignal.timeout(TIMEOUT_MS));
  } catch (error) {
    if (error.status === 401) {
      showState({ state: "locked" });
      showPanels(false, false);
      await askForKey();
      continue;
    }
    showState({ state: "offline" }, `${error.message} Trying again.`);
  }
  if (status) show(status);
  await nextPoll();
}
