// Markdown within one line: code spans, formulas, emphasis and links, in one pass.

import { make } from "./dom.js";
import { formulaAt } from "./formula.js";

/** Bounds both the nesting and the search for an opener. */
const MAX_OPENERS = 16;
const LINK_SCHEMES = ["http:", "https:", "mailto:"];

const MARKUP = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<|\$+|https?:\/\//g;
const DESTINATION = /\(<?((?:[^\s()<>]|\([^\s()<>]*\))+)>?(?: "[^"]*")?\)/y;
const BRACKETED_URL = /([^\s<>]+)>/y;
const REST_OF_URL = /[^\s<>[\]`"*，。；：！？、（）「」]*/y;

const isSpace = (character) => /\s/.test(character);
const isPunctuation = (character) => /[\p{P}\p{S}]/u.test(character);
/** Scripts without spaces put a word right after `**title:**`, where CommonMark sees no closer. */
const isLatinWord = (character) => /[\p{Script=Latin}\d]/u.test(character);

/** The line's nodes and strings. */
export const inline = (text) => new InlineParser(text).parse();

class InlineParser {
  #text;
  #position = 0;
  #nodes = [];
  /** Brackets and runs of `*`, `_` or `~` that may yet be closed, each with its index in #nodes. */
  #openers = [];
  /** Where the runs of backticks of each length start, last first. */
  #backticks = new Map();

  constructor(text) {
    this.#text = text;
    for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.#backticks.has(run.length)) this.#backticks.set(run.length, []);
      this.#backticks.get(run.length).push(index);
    }
  }

  parse() {
    for (;;) {
      const start = this.#position;
      const found = this.#match(MARKUP);
      this.#nodes.push(this.#text.slice(start, found?.index));
      if (!found) return joinStrings(this.#nodes);
      const [token] = found;
      if (/^(?:\$|\\[([])/.test(token)) this.#formula(token, found.index);
      else if (token[0] === "\\") this.#nodes.push(token[1]);
      else if (token[0] === "`") this.#codeSpan(token);
      else if (token.endsWith("[")) this.#open({ mark: "[" }, token);
      else if (token === "]") this.#link();
      else if (token === "<") this.#bracketedUrl();
      else if (token[0] === "h") this.#bareUrl(token);
      else this.#emphasis(token, this.#text[found.index - 1], this.#text[this.#position]);
    }
  }

  /** Moves past the match, if there is one. */
  #match(pattern) {
    pattern.lastIndex = this.#position;
    const found = pattern.exec(this.#text);
    if (found) this.#position = pattern.lastIndex;
    return found;
  }

  #open(opener, token) {
    if (this.#openers.length === MAX_OPENERS) this.#openers.shift();
    this.#openers.push({ ...opener, index: this.#nodes.length });
    this.#nodes.push(token);
  }

  #takeAfter(opener) {
    return joinStrings(this.#nodes.splice(opener.index + 1));
  }

  #formula(opener, start) {
    const text = formulaAt(this.#text, start, opener) ?? opener;
    this.#nodes.push(text);
    this.#position = start + text.length;
  }

  #codeSpan(run) {
    const starts = this.#backticks.get(run.length) ?? [];
    while (starts.at(-1) < this.#position) starts.pop();
    if (starts.length === 0) return this.#nodes.push(run);
    const code = this.#text.slice(this.#position, starts.at(-1));
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim() !== "";
    this.#nodes.push(make("code", isPadded ? code.slice(1, -1) : code));
    this.#position = starts.at(-1) + run.length;
  }

  #emphasis(run, before = " ", after = " ") {
    const [mark] = run;
    const { opens, closes } = sides(run, before, after);
    // CommonMark's rule of three, by which `*a**b**c*` nests.
    const pairs = (other) =>
      other.mark === mark &&
      !((opens || other.closes) && (other.length + run.length) % 3 === 0 && run.length < 3);
    let left = run.length;
    while (closes && left > 0) {
      const found = this.#openers.findLastIndex(pairs);
      if (found < 0) break;
      const opener = this.#openers[found];
      const marks = this.#nodes[opener.index];
      const used = Math.min(2, left, marks.length);
      const tag = mark === "~" ? "del" : ["em", "strong"][used - 1];
      this.#nodes.push(make(tag, ...this.#takeAfter(opener)));
      this.#nodes[opener.index] = marks.slice(used);
      this.#openers.length = marks.length > used ? found + 1 : found;
      left -= used;
    }
    if (opens && left > 0) this.#open({ mark, closes, length: run.length }, mark.repeat(left));
    else this.#nodes.push(mark.repeat(left));
  }

  /** An image becomes a link to it, so that nothing is loaded. */
  #link() {
    const found = this.#openers.findLastIndex(({ mark }) => mark === "[");
    if (found < 0) return this.#nodes.push("]");
    const [opener] = this.#openers.splice(found, 1);
    const start = this.#position;
    const href = safeUrl(this.#match(DESTINATION)?.[1]);
    if (!href) return this.#nodes.push(`]${this.#text.slice(start, this.#position)}`);
    const label = this.#takeAfter(opener);
    this.#nodes[opener.index] = link(href, label.length ? label : [href]);
    // No link holds another.
    this.#openers = this.#openers.slice(0, found).filter(({ mark }) => mark !== "[");
  }

  #isInBrackets() {
    return this.#openers.some(({ mark }) => mark === "[");
  }

  #bracketedUrl() {
    const start = this.#position;
    const address = this.#isInBrackets() ? undefined : this.#match(BRACKETED_URL)?.[1];
    const href = safeUrl(address);
    if (!href) this.#position = start;
    this.#nodes.push(href ? link(href, [address]) : "<");
  }

  #bareUrl(scheme) {
    if (this.#isInBrackets()) return this.#nodes.push(scheme);
    const [rest] = this.#match(REST_OF_URL);
    const address = scheme + withoutPunctuation(rest);
    this.#position -= scheme.length + rest.length - address.length;
    const href = safeUrl(address);
    this.#nodes.push(href ? link(href, [address]) : address);
  }
}

/** Whether a run of `*`, `_` or `~` can open emphasis, and whether it can close it. */
function sides(run, before, after) {
  const faces = (inner, outer) => !isSpace(inner) && !(isPunctuation(inner) && isLatinWord(outer));
  const isWord = (character) => !isSpace(character) && !isPunctuation(character);
  const [opens, closes] = [faces(after, before), faces(before, after)];
  if (run[0] === "_") return { opens: opens && !isWord(before), closes: closes && !isWord(after) };
  // `a*b` and `x**2` are arithmetic far more often than emphasis.
  const isOperator = isLatinWord(before) && (run === "*" ? isLatinWord(after) : /\d/.test(after));
  const isMarkup = run[0] === "~" ? run.length === 2 : run.length <= 3;
  return { opens: isMarkup && opens && !isOperator, closes: isMarkup && closes };
}

/** Leaves out what ends the sentence or the bracket that an address stands in. */
function withoutPunctuation(address) {
  let unopened = address.split(")").length - address.split("(").length;
  let end = address.length;
  while (/[.,:;!?'_~]/.test(address[end - 1] ?? "") || (address[end - 1] === ")" && unopened-- > 0))
    end -= 1;
  return address.slice(0, end);
}

function safeUrl(address) {
  if (!address || !URL.canParse(address)) return null;
  const { protocol, href } = new URL(address);
  return LINK_SCHEMES.includes(protocol) ? href : null;
}

function link(href, label) {
  const attributes = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return Object.assign(make("a", ...label), attributes);
}

function joinStrings(nodes) {
  const joined = [];
  for (const node of nodes.filter(Boolean)) {
    if (typeof node === "string" && typeof joined.at(-1) === "string")
      joined.push(joined.pop() + node);
    else joined.push(node);
  }
  return joined;
}
