// Numbers as people read them.

export const NONE = "–";
const GIB = 2 ** 30;

export const integer = (number) => Math.round(number).toLocaleString("en");
export const rate = (number) => (number > 0 && number < 100 ? number.toFixed(1) : integer(number));
export const compact = (number) =>
  number < 1e4 ? integer(number) : number.toLocaleString("en", { notation: "compact" });
export const count = (number, noun) => `${integer(number)} ${noun}${number === 1 ? "" : "s"}`;
export const capitalise = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sentence = (text) => capitalise(text) + (/[.!?…]$/.test(text) ? "" : ".");
export const gib = (bytes) => (bytes / GIB).toFixed(1);
export const percent = (part, all) => `${(100 * part) / all}%`;
export const size = (bytes) => (bytes < GIB ? `${rate(bytes / 2 ** 20)} MiB` : `${gib(bytes)} GiB`);

export function span({ start, end }) {
  if (end === start) return NONE;
  return end - start === 1 ? `${start}` : `${start}–${end - 1}`;
}

export function parameters(number) {
  if (number >= 1e9) return `${(number / 1e9).toFixed(1)}B`;
  return number >= 1e6 ? `${integer(number / 1e6)}M` : integer(number);
}

export function duration(seconds) {
  if (seconds < 1) return `${integer(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toFixed(1))} s`;
  if (seconds < 7200) return `${integer(seconds / 60)} min`;
  return seconds < 172800 ? `${integer(seconds / 3600)} h` : `${integer(seconds / 86400)} days`;
}

export function clock(milliseconds) {
  const time = new Date(milliseconds);
  if (time.toDateString() === new Date().toDateString()) return time.toLocaleTimeString("en-GB");
  return time.toLocaleDateString("en", { month: "short", day: "numeric" });
}
