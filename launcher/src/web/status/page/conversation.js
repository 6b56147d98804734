// The turns so far, and the one that is running.

import { RequestError } from "./api.js";
import { byId } from "./dom.js";
import { generateImage, generateText } from "./generate.js";
import { followEnd, jumpToEnd } from "./scroll.js";
import { Turn } from "./turn.js";

export class Conversation {
  /** The turns that have ended. */
  turns = [];
  /** The turn that is being answered, or null. */
  running = null;
  #controller = null;

  /**
   * Runs a turn, in place of the last one if `isRetry`. Resolves to its `outcome`. If it ended
   * before there was an answer, the `error` and the `unanswered` prompt are the caller's to show.
   */
  async send(prompt, settings, isRetry) {
    const replaced = isRetry ? this.turns.pop() : null;
    replaced?.element.remove();
    const turn = new Turn(prompt, followEnd);
    [this.running, this.#controller] = [turn, new AbortController()];
    byId("turns").append(turn.element);
    jumpToEnd();

    const { outcome, error, isComplete } = await this.#answer(turn, settings);
    this.running = null;
    turn.finish(outcome, error !== null);
    if (isComplete || turn.hasAnswer) {
      this.turns.push(turn);
      return { outcome, error: null, unanswered: null };
    }
    // Reasoning is worth reading even if it led to no answer, though not at the cost of one.
    if (turn.hasReasoning && !replaced) this.turns.push(turn);
    else turn.element.remove();
    if (replaced) {
      this.turns.push(replaced);
      byId("turns").append(replaced.element);
    }
    followEnd();
    return { outcome, error, unanswered: replaced ? null : prompt };
  }

  stop() {
    this.#controller?.abort();
  }

  /** No turn may be running. */
  clear() {
    this.turns = [];
    byId("turns").replaceChildren();
    jumpToEnd();
  }

  async #answer(turn, { model, isImage, system, temperature }) {
    const { signal } = this.#controller;
    try {
      const outcome = await (isImage
        ? generateImage(turn, { model, prompt: turn.prompt }, signal)
        : generateText(turn, { model, temperature, messages: this.#messages(system) }, signal));
      return { outcome, error: null, isComplete: true };
    } catch (thrown) {
      if (signal.aborted) return { outcome: "Stopped", error: null, isComplete: false };
      const isOurs = thrown instanceof RequestError;
      if (!isOurs) console.error(thrown);
      const error = isOurs ? thrown : new RequestError("The answer could not be shown.", 200);
      return { outcome: `Broke off. ${error.message}`, error, isComplete: false };
    } finally {
      // Frees the server, if it was the page that gave up.
      this.stop();
    }
  }

  /** Chat templates want the roles to alternate, so a turn with no text answer is left out. */
  #messages(system) {
    const pair = ({ prompt, answer }) => [
      { role: "user", content: prompt },
      { role: "assistant", content: answer },
    ];
    return [
      ...(system ? [{ role: "system", content: system }] : []),
      ...this.turns.filter((turn) => turn.answer.trim()).flatMap(pair),
      { role: "user", content: this.running.prompt },
    ];
  }
}
