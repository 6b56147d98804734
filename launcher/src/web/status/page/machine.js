// The heading, and a block for each card.

import { badge, make, setChildren, setText, styled } from "./dom.js";
import { capitalise, count, gib, NONE, percent } from "./format.js";

const HOT_CELSIUS = 83;

export function showMachine({ machine, plan, other_plans: others }) {
  setText("name", machine.processor ?? machine.name);
  const known = `${machine.vram_gib} GB of VRAM · the Crynux network sees “${machine.node_name}”`;
  setText("summary", machine.node_name ? known : capitalise(machine.reason));

  const ranks = [plan, ...others].flatMap((it) => it?.ranks ?? []);
  const ranksOn = (device) => ranks.filter((rank) => rank.device === device);
  const blocks = machine.cards.map((it) => card(it, ranksOn(it.uuid)));
  if (machine.processor) blocks.push(processor(machine.processor, ranksOn("cpu")));
  setChildren("devices", ...(blocks.length ? blocks : [make("p.quiet", "None can be used.")]));
}

function heading(name, mark) {
  return make("div.spread", make("h3", name), mark);
}

function rankBadge(ranks) {
  if (ranks.length === 0) return badge("Selected");
  return badge(ranks.length === 1 ? `Rank ${ranks[0].rank}` : count(ranks.length, "rank"), "busy");
}

function processor(name, ranks) {
  return make("div.device", heading(name, rankBadge(ranks)), make("p.quiet", "No GPU is in use."));
}

function card({ index, uuid, name, ignored, reading, unread }, ranks) {
  return make(
    ignored ? "div.device.ignored" : "div.device",
    make(
      "div",
      heading(name, ignored ? badge("Ignored") : rankBadge(ranks)),
      make("p.quiet.mono", `GPU ${index}`, uuid ? ` · ${uuid.slice(0, 12)}` : null),
    ),
    ignored ? make("p.quiet", capitalise(ignored)) : null,
    reading ? gauges(reading) : make("p.notice", `No figures: ${unread}`),
  );
}

function gauges({ used_bytes: used, total_bytes: total, load_percent: load, celsius }) {
  const heat = celsius >= HOT_CELSIUS ? "bad" : "good";
  return make(
    "div.gauges",
    gauge("Memory", `${gib(used)} of ${gib(total)} GiB`, percent(used, total)),
    gauge("Load", load === null ? NONE : `${load}%`, percent(load, 100)),
    gauge("Temp.", celsius === null ? NONE : `${celsius} °C`, percent(celsius, 100), heat),
  );
}

function gauge(name, value, width, tone = "") {
  const bar = make(`div.bar.${tone}`, styled(make("div"), { width }));
  return make("div", make("p.quiet", name), make("p", value), bar);
}
