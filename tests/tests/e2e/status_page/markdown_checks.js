// Runs in the page for markdown.rs. It takes the renderer's module, and returns the checks.
({ Markdown }) => {
  const LONG = 30_000;
  const TAGS = /^(a|p|span|h[1-6]|em|strong|del|code|pre|div|button|[uo]l|li|blockquote|hr|t\w+)$/;
  const PIECES = [
    ..."\n\n\n\n  \t\r*_`[]()<>|\\#!~a1🌊",
    ...["**", "~~", "```", "\n```\n", "\n- ", "\n1. ", "\n  - ", "\n> ", "\n# ", "\n---\n"],
    ...["\na|b\n-|-\n", "](http://a.test)", "](javascript:a)", "<img src=x>", "http://a.test"],
    ...["$", "$$", "\n$$\n", "\\(", "\\)", "\\[", "\n\\[", "\\]"],
  ];

  function render(...parts) {
    const root = document.createElement("div");
    const markdown = new Markdown(root);
    for (const part of parts) markdown.write(part);
    return { root, markdown };
  }

  function outline(node) {
    if (node instanceof Text) return node.data;
    const children = [...node.childNodes].map(outline).join("");
    if (node.className === "line") return `[${children}]`;
    return `${node.localName}${node.start ?? ""}${node.href ? `<${node.href}>` : ""}(${children})`;
  }

  const depth = (node) => 1 + [...node.children].reduce((most, it) => Math.max(most, depth(it)), 0);
  const isSafe = (element) =>
    TAGS.test(element.localName) && (!element.href || element.protocol === "http:");

  let seed = 1;
  function random(limit) {
    seed = (seed * 48271) % 0x7fffffff;
    return seed % limit;
  }

  return {
    outline: (text) => [...render(text).root.childNodes].map(outline).join(""),

    /** A text that gives an unsafe node, or other nodes when it comes in parts. */
    findBadRandomText(count) {
      for (let index = 0; index < count; index += 1) {
        // Some have lines that must be rendered in pieces.
        const times = () => (index % 30 === 0 && random(20) === 0 ? 2500 : 1);
        const piece = () => PIECES[random(PIECES.length)];
        const text = Array.from({ length: 60 }, () => {
          const it = piece();
          return it.includes("\n") ? it : it.repeat(times());
        }).join("");
        const parts = [];
        for (let start = 0; start < text.length; start += parts.at(-1).length)
          parts.push(text.slice(start, start + 1 + random(Math.ceil(text.length / 30))));
        const { root } = render(text);
        const isGood =
          root.isEqualNode(render(...parts).root) && [...root.querySelectorAll("*")].every(isSafe);
        if (!isGood) return text;
      }
      return null;
    },

    /** How much text is put into the page for one more unit at the end of a long block. */
    charactersRedrawn([start, unit]) {
      const { root, markdown } = render(start + unit.repeat(LONG / unit.length));
      const observer = new MutationObserver(() => {});
      observer.observe(root, { subtree: true, childList: true });
      markdown.write(unit);
      const added = observer.takeRecords().flatMap((record) => [...record.addedNodes]);
      return added.reduce((sum, node) => sum + node.textContent.length, 0);
    },

    /** The unit's mirror image follows it, to close what it has opened. */
    depthOfRepeated(unit) {
      const mirrored = [...unit].reverse().join("");
      const line = unit.repeat(2000 / unit.length) + mirrored.repeat(2000 / unit.length);
      return depth(render(`${line}\n`.repeat(4) + unit.repeat(LONG / unit.length)).root);
    },
  };
}
