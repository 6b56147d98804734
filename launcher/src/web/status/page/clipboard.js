// The Copy buttons.

const CONFIRMATION_MS = 1500;

/** Browsers keep `navigator.clipboard` from a page that another machine serves over plain HTTP. */
function copyByCommand(text) {
  const fill = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  document.addEventListener("copy", fill);
  const hasCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return hasCopied;
}

async function write(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyByCommand(text);
  }
}

export async function copy(button, text) {
  button.textContent = (await write(text)) ? "Copied" : "Not copied";
  setTimeout(() => button.replaceChildren("Copy"), CONFIRMATION_MS);
}
