//! The status page in headless Chromium, and the probes beside it.

mod browser;
mod cards;
mod chat;
mod markdown;
mod models;
mod ranks;
mod replicas;
mod routing;
mod scripted_api;

/// It would run as markup, and is too long for a phone's line. It can be a folder's name.
const HOSTILE: &str = "<img src=x onerror=alert(1)><b>\"'&amp;\
    WWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWW";
