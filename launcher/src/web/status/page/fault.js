// The newest fault of any replica: when it happened, and what became of it.

import { byId, setText } from "./dom.js";
import { clock, duration, sentence } from "./format.js";

function describeOutcome({ outcome, response, recovery_seconds: seconds }) {
  if (outcome === "halted") return ["bad", "It has stopped for good."];
  if (outcome === "no_model") return ["warn", "No model has been loaded since."];
  if (outcome === "recovering")
    return ["warn", response ? `Recovering: ${response}.` : "Recovering."];
  return ["settled", seconds ? `Recovered in ${duration(seconds)}.` : "Serving went on."];
}

export function showFault({ last_fault: fault, replicas }) {
  byId("fault").hidden = fault === null;
  if (fault === null) return;
  const [tone, outcome] = describeOutcome(fault);
  const replica = replicas.length > 1 ? ` · replica ${fault.replica}` : "";
  byId("fault").className = `notice ${tone}`;
  setText(
    "fault-time",
    `${clock(fault.at)}, ${duration(Math.max(1, fault.seconds_ago))} ago${replica}`,
  );
  setText("fault-cause", sentence(fault.cause));
  setText("fault-outcome", outcome);
}
