// Keeps the end of the conversation in view, for as long as the reader is at the end.

import { byId } from "./dom.js";

/** Text that streams in moves the end away from a reader who is scrolling down to it. */
const NEAR_PIXELS = 48;

const log = byId("log");
let isFollowing = true;
let lastTop = 0;

const distanceToEnd = () => log.scrollHeight - log.clientHeight - log.scrollTop;

function setFollowing(follows) {
  isFollowing = follows;
  byId("latest").hidden = follows;
}

export function followEnd() {
  if (!isFollowing) return;
  log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}

export function jumpToEnd() {
  setFollowing(true);
  followEnd();
}

log.addEventListener("scroll", () => {
  const top = log.scrollTop;
  if (top < lastTop) setFollowing(distanceToEnd() <= 1);
  else if (distanceToEnd() < NEAR_PIXELS) setFollowing(true);
  lastTop = top;
});

// Unfolding a finished turn's reasoning moves the end out of sight without any scrolling.
function onToggle({ target }) {
  if (!target.closest(".running")) setFollowing(distanceToEnd() <= 1);
}
log.addEventListener("toggle", onToggle, { capture: true });

// A longer message or a phone's keyboard takes room from the log.
new ResizeObserver(followEnd).observe(log);
