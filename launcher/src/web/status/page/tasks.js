// The figures at the top, and the latest tasks.

import { describeReplay } from "./activity.js";
import { badge, byId, make, setChildren, setNotice, setText, styled, table } from "./dom.js";
import { capitalise, clock, compact, duration, integer, NONE, percent, rate } from "./format.js";

const AVERAGED_SECONDS = 5;
const TONES = { running: "busy", succeeded: "good", failed: "bad" };

export function showTasks({ tasks, replay, drafted_tokens, accepted_tokens }) {
  setNotice("replay", replay ? describeReplay(replay) : "", "busy");
  showRate(tasks.tokens_by_second);
  showDrafts(drafted_tokens, accepted_tokens);
  setText("in-flight", integer(tasks.in_flight));
  setText("refused", `${integer(tasks.refused)} refused`);
  setText("succeeded", compact(tasks.succeeded));
  setText("unfinished", `${integer(tasks.failed)} failed, ${integer(tasks.cancelled)} cancelled`);
  setChildren(
    "tasks",
    tasks.recent.length ? table(COLUMNS, tasks.recent) : make("p.quiet", "None yet."),
  );
}

function showRate(bySecond) {
  const latest = bySecond.slice(-AVERAGED_SECONDS).reduce((sum, tokens) => sum + tokens, 0);
  const peak = Math.max(...bySecond);
  setText("rate", rate(latest / AVERAGED_SECONDS));
  setText("rate-note", `peak ${integer(peak)} in 60 s`);
  const bar = (tokens) =>
    tokens ? styled(make("div"), { height: percent(tokens, peak) }) : make("div.none");
  setChildren("history", ...bySecond.map(bar));
}

function showDrafts(drafted, accepted) {
  byId("drafts").hidden = !drafted;
  const counts = `${integer(accepted)} of ${integer(drafted)} drafted tokens accepted`;
  setText(
    "drafts",
    drafted ? `Speculation: ${counts} (${integer((100 * accepted) / drafted)}%)` : "",
  );
}

const orNone = (value, format) => (value === null ? NONE : format(value));

const COLUMNS = {
  Task: ({ model, kind, delegated, started_at: started, error }) =>
    make(
      "div",
      make("p", model || "No model named"),
      make("p.quiet.mono", `${clock(started)} · ${kind}`, delegated ? " · stock worker" : null),
      error === null ? null : make("p.error", error),
    ),
  State: ({ state }) => badge(capitalise(state), TONES[state]),
  Prompt: (task) => orNone(task.prompt_tokens, integer),
  Cached: (task) => (task.cached_tokens ? integer(task.cached_tokens) : NONE),
  Output: (task) => (task.tokens ? integer(task.tokens) : NONE),
  "First token": (task) => orNone(task.first_token_seconds, duration),
  "Tokens/s": (task) => orNone(task.tokens_per_s, rate),
  Time: (task) => duration(task.seconds),
};
