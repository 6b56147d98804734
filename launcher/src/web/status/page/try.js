// Sends one prompt to the chat API or the image API, and shows the result.

import { events, request } from "./api.js";
import { byId, make, setChildren, setText } from "./dom.js";
import { capitalise, count, duration } from "./format.js";

const EXAMPLES = { chat: "What is the capital of France?", image: "A lighthouse at dusk" };

let running = null;
let pipelines = [];

const isImageModel = () => pipelines.includes(byId("model").value);

function showExample() {
  byId("prompt").placeholder = isImageModel() ? EXAMPLES.image : EXAMPLES.chat;
}

export function offerModels(models, imageModels) {
  pipelines = imageModels;
  byId("try").hidden = models.length === 0;
  // Without a value of its own, an option's white space would be collapsed.
  setChildren("model", ...models.map((value) => Object.assign(make("option", value), { value })));
  showExample();
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
}

function showOutcome(text, style = "quiet") {
  setText("outcome", text);
  byId("outcome").className = style;
}

/** Follows the end of the text, unless the reader has scrolled away from it. */
function appendText(id, text) {
  if (!text) return;
  const box = byId(id);
  const follows = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
  box.append(text);
  if (follows) box.scrollTop = box.scrollHeight;
}

/** Streams a chat reply into the page, and returns a one-line summary. */
async function chat(signal) {
  const started = performance.now();
  const response = await request("v1/chat/completions", signal, {
    model: byId("model").value,
    messages: [{ role: "user", content: byId("prompt").value }],
    temperature: 0,
    stream: true,
    stream_options: { include_usage: true },
  });
  let generated = "Done";
  let wasCut = false;
  for await (const { choices, usage, error } of events(response)) {
    if (error) throw new Error(error.message);
    const { delta, finish_reason: finish } = choices?.[0] ?? {};
    if (delta?.reasoning_content) byId("thinking").hidden = false;
    appendText("reasoning", delta?.reasoning_content);
    appendText("answer", delta?.content);
    wasCut ||= finish === "length";
    if (usage) generated = count(usage.completion_tokens, "token");
  }
  const time = duration((performance.now() - started) / 1000);
  return `${generated} in ${time}${wasCut ? ", cut off at the limit" : ""}`;
}

/** Shows one generated image, and returns a one-line summary. */
async function generateImage(signal) {
  const started = performance.now();
  const prompt = byId("prompt").value;
  const body = { model: byId("model").value, prompt };
  const { data, size, seed } = await (await request("v1/images/generations", signal, body)).json();
  const src = `data:image/png;base64,${data[0].b64_json}`;
  setChildren("image", Object.assign(make("img"), { src, alt: prompt }));
  const time = duration((performance.now() - started) / 1000);
  const note = data[0].flagged ? ", blacked out by the safety checker" : "";
  return `${size.replace("x", "×")} from seed ${seed} in ${time}${note}`;
}

byId("model").addEventListener("change", showExample);

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  setText("answer", "");
  setText("reasoning", "");
  setChildren("image");
  byId("thinking").hidden = true;
  showOutcome("Running…");
  setRunning(new AbortController());
  try {
    showOutcome(await (isImageModel() ? generateImage : chat)(running.signal));
  } catch (error) {
    if (running.signal.aborted) showOutcome("Stopped");
    else showOutcome(capitalise(error.message), "error");
  }
  running.abort();
  setRunning(null);
});

byId("stop").addEventListener("click", () => running?.abort());

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("try").requestSubmit();
});
