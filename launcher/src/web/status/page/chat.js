// The chat's controls.
//
// Send and Stop are two buttons that never move or vanish, so the second half of a double click
// cannot land on the other one.

import { describeWait } from "./activity.js";
import { copy } from "./clipboard.js";
import { Conversation } from "./conversation.js";
import { byId, make, setChildren, setNotice, setText } from "./dom.js";
import { jumpToEnd } from "./scroll.js";

/** How long an error of the moment stays, if the server never seemed unwell. */
const ERROR_MS = 10_000;
/** What Safari reports for the Enter that ends a composition, after the composition has ended. */
const IME_KEY_CODE = 229;

const conversation = new Conversation();
const prompt = byId("prompt");
let status = null;
let pipelines = [];
/** The error above the message box, or null. */
let failure = null;
/** Resolves when the running turn has ended. */
let lastTurn = null;

const isComposing = (event) => event.isComposing || event.keyCode === IME_KEY_CODE;
const isImageModel = () => pipelines.includes(byId("model").value);

export function offerModels(models, imageModels) {
  pipelines = imageModels;
  // Without a value of its own, an option's white space would be collapsed.
  setChildren("model", ...models.map((value) => Object.assign(make("option", value), { value })));
}

/** Takes each poll's status, or only a `state` while the server is offline or locked. */
export function showChat(latest) {
  status = latest;
  if (failure?.error.isTemporary) {
    failure.wasUnready ||= !status.ready;
    const isOver = failure.wasUnready || performance.now() - failure.at > ERROR_MS;
    if (status.ready && isOver) failure = null;
  }
  update();
}

function update() {
  const { running, turns } = conversation;
  const { text, tone } = describeWait(
    status,
    running && (performance.now() - running.activeAt) / 1000,
  );
  setNotice("activity", text, tone);
  setNotice("chat-error", failure ? `No answer. ${failure.error.message}` : "", "bad");
  // Unlike `disabled`, this leaves the focus where it is.
  byId("send").ariaDisabled = running !== null || !prompt.value.trim();
  byId("stop").ariaDisabled = running === null;
  byId("welcome").hidden = running !== null || turns.length > 0;
  byId("settings").hidden = isImageModel();
  prompt.placeholder = isImageModel() ? "Describe an image" : "Write a message";
}

function clearError() {
  failure = null;
  update();
}

function settings() {
  const [model, system, temperature] = ["model", "system", "temperature"].map(
    (id) => byId(id).value,
  );
  return {
    model,
    isImage: isImageModel(),
    system: system.trim(),
    temperature: temperature ? Number(temperature) : undefined,
  };
}

function hasValidSettings() {
  if (isImageModel() || byId("temperature").checkValidity()) return true;
  byId("settings").open = true;
  return byId("temperature").reportValidity();
}

async function run(text, isRetry) {
  setText("announcement", "");
  const ending = conversation.send(text, settings(), isRetry);
  clearError();
  const { outcome, error, unanswered } = await ending;
  if (unanswered) prompt.value = [unanswered, prompt.value].filter(Boolean).join("\n\n");
  if (error) failure = { error, at: performance.now(), wasUnready: !status.ready };
  else setText("announcement", outcome);
  update();
}

function send() {
  if (conversation.running || !prompt.value.trim() || !hasValidSettings()) return;
  const text = prompt.value;
  prompt.value = "";
  lastTurn = run(text, false);
}

function retry() {
  if (conversation.running || !hasValidSettings()) return;
  lastTurn = run(conversation.turns.at(-1).prompt, true);
}

async function startNewChat() {
  conversation.stop();
  await lastTurn;
  conversation.clear();
  clearError();
}

/** Acts once for a double click, and leaves the caret in the message box. */
function press(event, action) {
  // A finger's tap must not bring up the keyboard.
  if (event.pointerType !== "touch") prompt.focus({ preventScroll: true });
  if (event.detail <= 1) action();
}

const BUTTONS = {
  send,
  stop: () => conversation.stop(),
  "new-chat": startNewChat,
  latest: jumpToEnd,
};
for (const [id, action] of Object.entries(BUTTONS)) {
  byId(id).addEventListener("click", (event) => press(event, action));
  byId(id).addEventListener("mousedown", (event) => event.preventDefault());
}

// Retry and Latest vanish at the first click, and the second would take the focus to the log.
byId("log").addEventListener("mousedown", (event) => {
  if (event.detail > 1 && document.activeElement === prompt) event.preventDefault();
});

byId("turns").addEventListener("click", (event) => {
  const { target } = event;
  if (target.matches(".retry")) press(event, retry);
  if (!target.matches(".copy")) return;
  const code = target.closest(".code")?.querySelector("code").textContent.replace(/\n$/, "");
  copy(target, code ?? conversation.turns.find((turn) => turn.element.contains(target)).answer);
});

prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  if (!event.repeat) send();
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || isComposing(event)) return;
  if (!byId("settings").open) conversation.stop();
  if (byId("chat").contains(event.target)) prompt.focus();
});

prompt.addEventListener("focus", () => byId("settings").removeAttribute("open"));
prompt.addEventListener("input", clearError);
byId("model").addEventListener("change", clearError);
