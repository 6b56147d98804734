// A node's share of native tasks, and what keeps the others with the stock worker.

import { byId, make, setChildren } from "./dom.js";
import { capitalise, count, integer } from "./format.js";

export function showRouting(routing) {
  byId("routing-panel").hidden = routing === null;
  if (routing === null) return;
  setChildren(
    "routing",
    make("p", share(routing)),
    ...list("With the stock worker", routing.delegated.map(delegated)),
    ...list("Being verified", routing.verifying.map(verifying)),
  );
}

function share({ tasks, native_tasks: native, speed_up: speedUp }) {
  if (tasks === 0) return "No task yet.";
  const percent = integer((100 * native) / tasks);
  const ran = `${integer(native)} of the last ${count(tasks, "task")} ran natively (${percent}%)`;
  if (speedUp === null) return `${ran}.`;
  return `${ran}, ${speedUp.toFixed(1)} times as fast as the stock worker once loaded.`;
}

const list = (heading, items) => (items.length ? [make("h2", heading), ...items] : []);

const item = (model, figures, note) =>
  make(
    "div",
    make("p", model || "No model named", make("span.quiet", ` · ${figures}`)),
    make("p.quiet", capitalise(note)),
  );

const delegated = ({ model, tasks, reason }) => item(model, count(tasks, "task"), reason);

function verifying(progress) {
  const { model, agreed_tokens: agreed, needed_tokens: needed, kept_tasks: kept } = progress;
  const tokens = agreed < needed ? `${integer(agreed)} of ${integer(needed)}` : integer(agreed);
  const figures = `${tokens} tokens agree, ${count(kept, "task")} kept`;
  return item(
    model,
    figures,
    progress.obstacle ?? "it needs more tasks, and pauses to replay them",
  );
}
