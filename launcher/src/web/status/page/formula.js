// Finds TeX formulas, so that Markdown's rules can leave them as they are written.

/** Each search stops at the next opener of its kind, so the cost of a line stays linear. */
const FORMULAS = {
  "\\(": /\\\((?:\\[^()]|[^\\`])*\\\)/y,
  "\\[": /\\\[(?:\\[^[\]]|[^\\`])*\\\]/y,
  $$: /\$\$(?:\\.|\$(?!\$)|[^\\`$])+\$\$/y,
  // A price has a digit after its sign, or a digit or a currency before it.
  $: /(?<![A-Za-z\d])\$(?:\\.|[^\\`$])+\$(?!\d)/y,
};

/** The formula that `opener` starts at `start`, if it ends in this line. */
export function formulaAt(line, start, opener) {
  const pattern = FORMULAS[opener];
  if (!pattern) return undefined;
  pattern.lastIndex = start;
  const [formula] = pattern.exec(line) ?? [];
  if (opener !== "$" || !formula) return formula;
  const [, first] = formula;
  if (/\S/.test(first) && /\s/.test(formula.at(-2))) return undefined;
  // Prose between two signs, as in `$5 or 6$`, has spaces and none of TeX's characters.
  const mayBeProse = /[\s\d]/.test(first) && /\s/.test(formula);
  return mayBeProse && !/[\\^_{=]/.test(formula) ? undefined : formula;
}

/** Where a display formula starts that goes on in the next line, and what will close it. */
export function unclosedFormula(line) {
  const bracket = /^\s*\\\[(?!.*\\\])|\\\[\s*$/.exec(line);
  if (bracket) return { start: bracket.index, closer: "\\]" };
  // After other text, `$$` may be a restaurant's price.
  return /^\s*\$\$(?!\$|.*\$\$)/.test(line) ? { start: 0, closer: "$$" } : null;
}
