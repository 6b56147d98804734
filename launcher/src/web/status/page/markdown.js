// Markdown's blocks, rendered as their text arrives.
//
// A finished line is rendered once. The unfinished one is rendered too, and undone when more text
// comes. So the cost of a write does not grow with what came before, and the result does not depend
// on how the text was divided. For the same reason, emphasis and code spans end with their line.

import { make } from "./dom.js";
import { unclosedFormula } from "./formula.js";
import { inline } from "./inline.js";

/** A longer line is rendered in pieces. */
const MAX_LINE = 4096;
const MAX_DEPTH = 16;
const MAX_COLUMNS = 64;
const TAB = 4;

const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(?:[-+*]|(\d{1,9})[.)])[ \t]+/;
const HEADING = /^(#{1,6})[ \t]+/;
const FENCE = /^(?:`{3,}|~{3,})/;
const RULE = /^(?:-{3,}|\*{3,}|_{3,})$/;
const ALIGNMENT = /^:?-+:?$/;

export class Markdown {
  #root;
  #unfinished = "";
  #undo = [];
  // Both are replaced and never changed, so that undoing only has to put them back.
  /** The open quotes and list items, outermost first. */
  #containers = [];
  /** The open paragraph, fence or table. A paragraph has a `closer` while a formula is open. */
  #leaf = null;
  /** Whether the next text is the rest of a line that was too long. */
  #isMidLine = false;

  constructor(root) {
    this.#root = root;
  }

  write(text) {
    while (this.#undo.length) this.#undo.pop()();
    const lines = (this.#unfinished + text.replaceAll("\r", "")).split("\n");
    const last = lines.pop();
    for (const line of lines) this.#render(this.#renderExcess(line), "\n");
    this.#unfinished = this.#renderExcess(last);

    const state = [this.#containers, this.#leaf, this.#isMidLine];
    this.#undo = [() => ([this.#containers, this.#leaf, this.#isMidLine] = state)];
    if (this.#unfinished) this.#render(this.#unfinished, "");
  }

  /** Renders pieces of the line until the rest is short enough, and returns that. */
  #renderExcess(line) {
    let rest = line;
    while (rest.length > MAX_LINE) {
      const end = pieceLength(rest.slice(0, MAX_LINE));
      this.#render(rest.slice(0, end), "");
      rest = rest.slice(end);
    }
    return rest;
  }

  /** `ending` is empty unless the line ends here. */
  #render(text, ending) {
    if (!this.#isMidLine) this.#startLine(text, ending);
    else if (this.#leaf?.fence) this.#addCode(text + ending);
    else this.#addText(text);
    this.#isMidLine = !ending;
  }

  #startLine(line, ending) {
    const { rest, depth } = this.#continueContainers(line);
    const isContinued = depth === this.#containers.length;
    if (isContinued && this.#leaf?.fence) return this.#continueFence(rest, ending);
    // As in TeX, a formula holds no blank line.
    if (this.#leaf?.closer && rest.trim()) return this.#addText(rest);

    const [outer, leaf] = [this.#containers, this.#leaf];
    [this.#containers, this.#leaf] = [outer.slice(0, depth), null];
    const content = this.#openContainers(rest, outer[depth]);
    const text = content.trim();
    if (!text || this.#openLeaf(text, indentOf(content))) return;

    const hasOpened = this.#containers.length > depth;
    if (!hasOpened && leaf?.alignments && isContinued && text.includes("|")) {
      this.#leaf = leaf;
      return this.#add(leaf.body, row("td", text, leaf.alignments));
    }
    // A paragraph goes on even without its quote's mark or its item's indent.
    if (!hasOpened && leaf?.paragraph) [this.#containers, this.#leaf] = [outer, leaf];
    if (isContinued && this.#openTable(text)) return;
    // Code that a model has not fenced keeps its indent.
    this.#addText(indentOf(content) < TAB ? text : content);
  }

  /** How many open containers the line stays in, and what is left of it inside them. */
  #continueContainers(line) {
    let [rest, depth] = [line, 0];
    for (const { list, minIndent, indent } of this.#containers) {
      // Models often fail to indent the code of a fence in a list.
      const stays = list
        ? indentOf(rest) >= minIndent || !rest.trim() || this.#leaf?.fence
        : QUOTE.test(rest);
      if (!stays) break;
      rest = list ? dedent(rest, indent) : rest.replace(QUOTE, "");
      depth += 1;
    }
    return { rest, depth };
  }

  /** Returns the rest of the line. `closed` is the container that it has just left, if any. */
  #openContainers(line, closed) {
    let [rest, previous] = [line, closed];
    while (this.#containers.length < MAX_DEPTH) {
      const text = rest.trimStart();
      const item = isRule(text) ? null : ITEM.exec(text);
      if (item) this.#openItem(item, indentOf(rest), previous);
      else if (QUOTE.test(text)) this.#push({ element: this.#addBlock(make("blockquote")) });
      else break;
      [rest, previous] = [text.replace(item ? ITEM : QUOTE, ""), null];
    }
    return rest;
  }

  #openItem([marker, number], indent, previous) {
    const tag = number ? "ol" : "ul";
    const list = previous?.list?.localName === tag ? previous.list : this.#addBlock(make(tag));
    if (number && list !== previous?.list) list.start = Number(number);
    // CommonMark wants the marker's whole width, but models nest by two spaces under "1. " too.
    const indents = { minIndent: indent + 2, indent: indent + marker.length };
    this.#push({ element: this.#add(list, make("li")), list, ...indents });
  }

  /** Returns whether the text is a rule, a heading or the start of a fence. */
  #openLeaf(text, indent) {
    const [heading, [fence]] = [HEADING.exec(text), FENCE.exec(text) ?? []];
    if (isRule(text)) {
      this.#addBlock(make("hr"));
    } else if (heading) {
      const title = text.slice(heading[0].length).replace(/ #+$/, "");
      this.#addBlock(make(`h${heading[1].length}`, ...inline(title)));
    } else if (fence && !text.includes("`", fence.length)) {
      const [language] = text.slice(fence.length).trim().split(" ");
      const [code, copy] = [make("code"), make("button.copy.plain", "Copy")];
      copy.type = "button";
      this.#addBlock(make("div.code", make("div.spread", language, copy), make("pre", code)));
      this.#leaf = { fence, indent, code };
    } else {
      return false;
    }
    return true;
  }

  #continueFence(line, ending) {
    const { fence, indent } = this.#leaf;
    const text = line.trim();
    const closes = text.startsWith(fence) && FENCE.exec(text)[0] === text;
    if (closes && indentOf(line) < indent + TAB) this.#leaf = null;
    else this.#addCode(dedent(line, indent) + ending);
  }

  /** Returns whether the text is a table's second line. The first then leaves its paragraph. */
  #openTable(text) {
    const { paragraph, lastLine } = this.#leaf ?? {};
    if (!lastLine?.includes("|") || !text.includes("|")) return false;
    const marks = cells(text).map((cell) => cell.trim());
    const fits = marks.length <= MAX_COLUMNS && marks.length === cells(lastLine).length;
    if (!fits || !marks.every((mark) => ALIGNMENT.test(mark))) return false;

    this.#removeLast(paragraph);
    if (!paragraph.firstChild) this.#removeLast(paragraph.parentNode);
    const [alignments, body] = [marks.map(alignment), make("tbody")];
    const table = make("table", make("thead", row("th", lastLine, alignments)), body);
    this.#addBlock(make("div.table", table));
    this.#leaf = { body, alignments };
    return true;
  }

  // Each line is a box of its own, so that the browser lays out only the one that has changed.

  #addText(text) {
    const paragraph = this.#leaf?.paragraph ?? this.#addBlock(make("p"));
    const { nodes, closer } = lineNodes(text, this.#leaf?.closer);
    this.#add(paragraph, make("span.line", ...nodes));
    this.#leaf = { paragraph, lastLine: text, closer };
  }

  #addCode(text) {
    this.#add(this.#leaf.code, make("span.line", text));
  }

  #push(container) {
    this.#containers = [...this.#containers, container];
  }

  #addBlock(element) {
    return this.#add(this.#containers.at(-1)?.element ?? this.#root, element);
  }

  #add(parent, element) {
    parent.append(element);
    this.#undo.push(() => element.remove());
    return element;
  }

  #removeLast(parent) {
    const element = parent.removeChild(parent.lastChild);
    this.#undo.push(() => parent.append(element));
  }
}

/** `closer` ends the formula that is open before the line, and in the result the one after it. */
function lineNodes(text, closer) {
  if (closer && !text.includes(closer)) return { nodes: [text], closer };
  const end = closer ? text.indexOf(closer) + closer.length : 0;
  const rest = text.slice(end);
  const next = unclosedFormula(rest);
  const start = next?.start ?? rest.length;
  const nodes = [text.slice(0, end), ...inline(rest.slice(0, start)), rest.slice(start)];
  return { nodes: nodes.filter(Boolean), closer: next?.closer };
}

/** A piece ends with a sentence or a word if it can, and never within a character. */
function pieceLength(text) {
  for (const gap of [". ", "。", " "]) {
    const index = text.lastIndexOf(gap);
    if (index >= text.length / 2) return index + gap.length;
  }
  return /[\ud800-\udbff]/.test(text.at(-1)) ? text.length - 1 : text.length;
}

const isRule = (text) => RULE.test(text.replaceAll(" ", ""));
const indentOf = (line) => /^[ \t]*/.exec(line)[0].replaceAll("\t", " ".repeat(TAB)).length;

function dedent(line, columns) {
  let index = 0;
  for (let left = columns; left > 0 && /[ \t]/.test(line[index] ?? ""); index += 1)
    left -= line[index] === "\t" ? TAB : 1;
  return line.slice(index);
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.replaceAll("\\|", "|"));
}

function alignment(mark) {
  if (!mark.endsWith(":")) return "";
  return mark.startsWith(":") ? "center" : "right";
}

/** Cells beyond the last column join it, so that no text is lost. */
function row(tag, line, alignments) {
  const texts = cells(line);
  if (texts.length > alignments.length) texts.push(texts.splice(alignments.length - 1).join("|"));
  const cell = (text, index) => make(`${tag}.${alignments[index]}`, ...inline(text.trim()));
  return make("tr", ...texts.map(cell));
}
