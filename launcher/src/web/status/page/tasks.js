// The figures at the top, and the latest tasks.

import { badge, fill, make, styled, table, write } from "./dom.js";
import { brief, capital, clock, duration, NONE, percent, rate, whole } from "./format.js";

const AVERAGED_SECONDS = 5;
const TONES = { running: "busy", succeeded: "good", failed: "bad" };

export function showTasks(tasks) {
  showRate(tasks.tokens_by_second);
  write("in-flight", whole(tasks.in_flight));
  write("refused", `${whole(tasks.refused)} refused`);
  write("succeeded", brief(tasks.succeeded));
  write("unfinished", `${whole(tasks.failed)} failed, ${whole(tasks.cancelled)} cancelled`);
  fill("tasks", tasks.recent.length ? table(COLUMNS, tasks.recent) : make("p.quiet", "None yet."));
}

function showRate(bySecond) {
  const latest = bySecond.slice(-AVERAGED_SECONDS).reduce((sum, tokens) => sum + tokens, 0);
  const peak = Math.max(...bySecond);
  write("rate", rate(latest / AVERAGED_SECONDS));
  write("rate-note", `peak ${whole(peak)} in 60 s`);
  const bar = (tokens) =>
    tokens ? styled(make("div"), { height: percent(tokens, peak) }) : make("div.none");
  fill("history", ...bySecond.map(bar));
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
  State: ({ state }) => badge(capital(state), TONES[state]),
  Prompt: (task) => orNone(task.prompt_tokens, whole),
  Output: (task) => (task.tokens ? whole(task.tokens) : NONE),
  "First token": (task) => orNone(task.first_token_seconds, duration),
  "Tokens/s": (task) => orNone(task.tokens_per_s, rate),
  Time: (task) => duration(task.seconds),
};
