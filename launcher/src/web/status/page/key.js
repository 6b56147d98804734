// The form that asks for the API key.

import { hasKey, setKey } from "./api.js";
import { byId, setNotice } from "./dom.js";

const [form, field] = [byId("unlock"), byId("key")];

function showError(text) {
  setNotice("key-error", text, "bad");
  field.ariaInvalid = text !== "";
}

/** Resolves once a key has been entered. The form stays until the server has accepted one. */
export function askForKey() {
  if (!form.hidden) showError("That key is wrong. Check it and try again.");
  else if (hasKey()) showError("The server does not accept the key that this tab had.");
  form.hidden = false;
  field.focus();
  field.select();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      setKey(field.value);
      showError("");
      resolve();
    };
  });
}

export function closeKeyForm() {
  if (form.hidden) return;
  form.hidden = true;
  form.reset();
}

field.addEventListener("input", () => showError(""));
