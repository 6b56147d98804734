// Builds elements. Every string becomes a text node, and none is ever read as markup.

export const byId = (id) => document.getElementById(id);

/** `spec` is a tag and its classes, as in "p.quiet". Null children are left out. */
export function make(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.filter((child) => child !== null));
  return element;
}

export function styled(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

/** Leaves unchanged text alone, so that a selection in it survives. */
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

/** An empty notice is hidden. */
export function setNotice(id, text, tone) {
  setText(id, text);
  byId(id).hidden = !text;
  byId(id).className = `notice ${tone}`;
}

/** Leaves unchanged children alone, for the same reason. */
export function setChildren(id, ...children) {
  const old = byId(id).children;
  const isSame =
    old.length === children.length && children.every((it, n) => it.isEqualNode(old[n]));
  if (!isSame) byId(id).replaceChildren(...children);
}

export const badge = (text, tone = "") => make(`span.badge.${tone}`, text);

/** `columns` maps a heading to a row's cell. The first names the row, the second is its state. */
export function table(columns, rows) {
  const entries = Object.entries(columns);
  const classOf = (index) => ["title", "left"][index] ?? "";
  const headings = entries.map(([heading], index) => make(`th.${classOf(index)}`, heading));
  const cells = (row) =>
    entries.map(([heading, content], index) => {
      const cell = make(`td.${classOf(index)}`, content(row));
      cell.dataset.heading = heading;
      return cell;
    });
  const body = make("tbody", ...rows.map((row) => make("tr", ...cells(row))));
  return make("table.rows", make("thead", make("tr", ...headings)), body);
}
