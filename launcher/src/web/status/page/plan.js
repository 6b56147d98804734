// The loaded models: each rank's shard and state.

import { badge, make, setChildren, setText, styled, table } from "./dom.js";
import { capitalise, count, integer, NONE, parameters, percent, size, span } from "./format.js";

const COLOURS = [
  "#4f7cf7",
  "#14a89a",
  "#a56bf0",
  "#e8963a",
  "#e5609b",
  "#3aa9dd",
  "#83ab35",
  "#8a8fa8",
];
// With more heads, the grid lines between them would blur.
const MAX_GRID_HEADS = 32;
const TONES = { serving: "good", waiting: "", down: "bad", lost: "bad" };

export function showPlans({ plan, other_plans: others, replicas, machine, restarts }) {
  // The readiest replica's plan comes first from the server, and would change places at each fault.
  const plans = [plan, ...others].filter(Boolean);
  plans.sort((one, other) => one.ranks[0].replica - other.ranks[0].replica);
  const all = plans.flatMap((it) => it.ranks);
  const serving = all.filter((rank) => rank.state === "serving").length;
  setText("restarts", integer(restarts));
  setText(
    "ranks-up",
    all.length ? `${serving} of ${count(all.length, "rank")} serving` : "no ranks",
  );

  const hasReplicas = replicas.length > 1;
  const model = (it) =>
    make(
      "div.model",
      description(it),
      diagram(oneReplica(it)),
      ranks(it, machine.cards, hasReplicas),
    );
  const empty = [...replicas.keys()].filter((it) => !all.some(({ replica }) => replica === it));
  const notes = plans.length
    ? empty.map((it) => `Replica ${it} has no model.`)
    : ["No model is loaded."];
  setChildren("plan", ...plans.map(model), ...notes.map((note) => make("p.quiet", note)));
}

const oneReplica = (plan) => ({
  ...plan,
  ranks: plan.ranks.filter((rank) => rank.replica === plan.ranks[0].replica),
});

function description(plan) {
  const facts = [
    plan.mode.replace("_", " "),
    `${plan.numerics} numerics`,
    plan.dtype,
    `${parameters(plan.parameters)} parameters`,
    plan.units ? `up to ${integer(plan.context)} pixels` : `context ${integer(plan.context)}`,
  ];
  return make(
    "div",
    make("h3", plan.model ?? plan.family),
    make("ul.facts", ...facts.map((fact) => make("li", fact))),
    make("p.quiet", capitalise(plan.reason)),
  );
}

const coloured = (element, rank) => styled(element, { "--rank": COLOURS[rank % COLOURS.length] });

function parts({ units }, { start, end }) {
  return end - start === 1 ? units[start] : `${units[start]} to ${units[end - 1]}`;
}

/**
 * Layers run across and heads down, so a device map is columns and tensor parallel is bands.
 * A pipeline's parts run across, and its copies down.
 */
function diagram(plan) {
  const hasCopies = plan.units && plan.ranks.every((rank) => rank.layers.start === 0);
  const bands = hasCopies || plan.mode === "tensor_parallel" ? plan.ranks.length : 1;
  const rows = plan.units ? bands : plan.heads;
  const shard = ({ rank, state, layers, heads }) => {
    const label = make("span", make("span.word", "Rank "), rank);
    const block = make(
      ["serving", "waiting"].includes(state) ? "div.shard" : "div.shard.absent",
      label,
    );
    const held = plan.units ? parts(plan, layers) : `layers ${span(layers)}, heads ${span(heads)}`;
    block.title = `Rank ${rank}: ${held}`;
    const copy = hasCopies ? rank - plan.ranks[0].rank : 0;
    const { start, end } = plan.units ? { start: copy, end: copy + 1 } : heads;
    return styled(coloured(block, rank), {
      left: percent(layers.start, plan.layers),
      width: percent(layers.end - layers.start, plan.layers),
      top: percent(start, rows),
      height: percent(end - start, rows),
      "--layers": layers.end - layers.start,
      "--rows": rows > MAX_GRID_HEADS ? 1 : end - start,
    });
  };
  const axis = (spec, ...labels) => make(spec, ...labels.map((label) => make("span", label)));
  const down = plan.units ? ["", count(rows, "image"), ""] : [0, "attention heads", rows - 1];
  const across = plan.units ? [plan.units[0], plan.units.at(-1)] : [0, "layers", plan.layers - 1];
  const figure = make(
    "div.diagram",
    axis("div.axis.down", ...down),
    styled(make("div.grid", ...plan.ranks.map(shard)), { "--bands": bands }),
    axis("div.axis", ...across),
  );
  // The table below it says the same in words.
  figure.ariaHidden = "true";
  return figure;
}

function ranks(plan, cards, hasReplicas) {
  const device = (uuid) => {
    const card = cards.find((it) => it.uuid === uuid);
    return card ? `GPU ${card.index}` : uuid.slice(0, 12).toUpperCase();
  };
  const columns = {
    Rank: ({ rank }) => coloured(make("span.rank", `Rank ${rank}`), rank),
    State: ({ state }) => badge(capitalise(state), TONES[state] ?? "warn"),
    ...(hasReplicas && { Replica: (rank) => rank.replica }),
    ...(plan.ranks.some((rank) => rank.machine) && {
      Machine: (rank) => rank.machine ?? "this one",
    }),
    Device: (rank) => device(rank.device),
    ...(plan.units
      ? { Parts: (rank) => make("span.parts", parts(plan, rank.layers)) }
      : { Layers: (rank) => span(rank.layers), Heads: (rank) => span(rank.heads) }),
    Weights: (rank) => size(rank.weight_bytes),
    PID: (rank) => rank.pid ?? NONE,
    Restarts: (rank) => rank.restarts,
  };
  return table(columns, plan.ranks);
}
