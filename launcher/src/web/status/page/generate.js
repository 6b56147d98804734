// Asks the chat API or the image API for a turn's answer. Each returns a one-line summary.

import { requestEvents, requestJson } from "./api.js";
import { count, duration, rate } from "./format.js";

const secondsSince = (start) => (performance.now() - start) / 1000;

export async function generateText(turn, request, signal) {
  const started = performance.now();
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  let [tokens, firstAt, wasCut] = [0, null, false];
  for await (const { choices, usage } of requestEvents("v1/chat/completions", signal, body)) {
    const { delta, finish_reason: finish } = choices?.[0] ?? {};
    if (delta?.reasoning_content || delta?.content) {
      firstAt ??= performance.now();
      turn.append(delta.reasoning_content ?? "", delta.content ?? "");
    }
    wasCut ||= finish === "length";
    tokens = usage?.completion_tokens ?? tokens;
  }
  const parts = [`${count(tokens, "token")} in ${duration(secondsSince(started))}`];
  // Over a shorter time the rate would say more about the network than about the model.
  if (firstAt && secondsSince(firstAt) > 0.5)
    parts.push(`${rate((tokens - 1) / secondsSince(firstAt))} tokens/s`);
  if (wasCut) parts.push("cut off at the length limit");
  return parts.join(" · ");
}

export async function generateImage(turn, request, signal) {
  const started = performance.now();
  const { data, size, seed } = await requestJson("v1/images/generations", signal, request);
  turn.showImage(`data:image/png;base64,${data[0].b64_json}`);
  const note = data[0].flagged ? " · blacked out by the safety checker" : "";
  return `${size.replace("x", "×")} from seed ${seed} in ${duration(secondsSince(started))}${note}`;
}
