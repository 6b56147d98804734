// One message and its answer. Text is collected as it comes, and drawn at most once a frame.

import { make } from "./dom.js";
import { Markdown } from "./markdown.js";

/** The page waits this many times as long as a draw took, so that a slow phone stays usable. */
const REST_FACTOR = 10;
const [MIN_REST_MS, MAX_REST_MS] = [30, 400];

const action = (name, label) =>
  Object.assign(make(`button.plain.${name}`, label), { type: "button" });

/** Text that is shown as Markdown. */
class Stream {
  text = "";
  #undrawn = "";
  #markdown;

  constructor(name) {
    this.element = Object.assign(make(`div.markdown.${name}`), { dir: "auto" });
    this.#markdown = new Markdown(this.element);
  }

  append(text) {
    this.text += text;
    this.#undrawn += text;
  }

  draw() {
    if (this.#undrawn) this.#markdown.write(this.#undrawn);
    this.#undrawn = "";
  }
}

export class Turn {
  /** When the turn began, or text last came. */
  activeAt = performance.now();
  #reasoning = new Stream("reasoning");
  #answer = new Stream("answer");
  #summary = make("summary", "Thinking…");
  #thinking = make("details.thinking", this.#summary, this.#reasoning.element);
  #hasImage = false;
  #frame = null;
  #restsUntil = 0;
  #onDraw;

  /** `onDraw` is called after each change of the turn's size. */
  constructor(prompt, onDraw) {
    this.prompt = prompt;
    this.#onDraw = onDraw;
    this.#thinking.hidden = true;
    const message = Object.assign(make("p.message", prompt), { dir: "auto" });
    this.element = make("article.turn.running", message, this.#thinking, this.#answer.element);
  }

  /** The answer as the model wrote it, without its reasoning. */
  get answer() {
    return this.#answer.text;
  }

  get hasAnswer() {
    return this.#hasImage || this.answer.trim() !== "";
  }

  get hasReasoning() {
    return this.#reasoning.text !== "";
  }

  append(reasoning, answer) {
    this.activeAt = performance.now();
    this.#reasoning.append(reasoning);
    this.#answer.append(answer);
    this.#frame ??= requestAnimationFrame(() => this.#onFrame());
  }

  showImage(src) {
    this.#hasImage = true;
    const image = Object.assign(make("img"), { src, alt: this.prompt, onload: this.#onDraw });
    this.#answer.element.append(image);
  }

  finish(outcome, hasFailed) {
    const copy = this.answer.trim() ? action("copy", "Copy") : null;
    const words = make(hasFailed ? "p.outcome.error" : "p.outcome.quiet", outcome);
    this.element.append(make("footer", words, copy, action("retry", "Retry")));
    this.element.classList.remove("running");
    this.#summary.textContent = "Reasoning";
    this.#draw();
  }

  #onFrame() {
    if (performance.now() >= this.#restsUntil) this.#draw();
    else this.#frame = requestAnimationFrame(() => this.#onFrame());
  }

  #draw() {
    const started = performance.now();
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    if (this.hasReasoning) this.#thinking.hidden = false;
    if (this.answer && this.#summary.textContent !== "Reasoning")
      this.#summary.textContent = "Reasoning";
    this.#reasoning.draw();
    this.#answer.draw();
    this.#onDraw();
    const rest = REST_FACTOR * (performance.now() - started);
    this.#restsUntil = performance.now() + Math.min(Math.max(rest, MIN_REST_MS), MAX_REST_MS);
  }
}
