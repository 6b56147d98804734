//! Who may ask. A page in a browser can send requests to any address, loopback included.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::{HeaderMap, StatusCode};
use sha2::{Digest, Sha256};

use super::ApiError;

#[derive(clap::Args, Clone, Default)]
pub struct Access {
    /// Require "Authorization: Bearer KEY". The variable keeps it out of the process list
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_API_KEY",
        value_name = "KEY",
        hide_env_values = true,
        value_parser = parse_key
    )]
    pub api_key: Option<String>,

    /// A name that clients or a proxy reach this server by, besides localhost and IP addresses
    #[arg(long, env = "CRYNUX_LAUNCH_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    pub allow_host: Vec<String>,
}

/// A key that comes from a file often ends in a newline.
fn parse_key(text: &str) -> Result<String, &'static str> {
    let key = Some(text.trim()).filter(|key| !key.is_empty());
    key.map(Into::into).ok_or("it must not be empty")
}

impl Access {
    pub(super) fn check(&self, path: &str, headers: &HeaderMap) -> Result<(), ApiError> {
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let host = text(HOST).unwrap_or("localhost");
        if let Some(origin) = text(ORIGIN) {
            let authority = origin.split_once("://").map_or(origin, |(_, rest)| rest);
            if !authority.eq_ignore_ascii_case(host) && !self.lists(authority) {
                let why = "a page on another origin may not use this server; \
                           behind a proxy, give its name to --allow-host";
                return Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", why));
            }
        }
        if matches!(path, "/" | "/health" | "/ready") || path.starts_with("/assets/") {
            return Ok(());
        }
        match &self.api_key {
            Some(key) => check_key(key, text(AUTHORIZATION)),
            // Whoever owns a name can point it at this machine, and is then the same origin.
            None if is_unforgeable(name_in(host)) || self.lists(host) => Ok(()),
            None => Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "host_not_allowed",
                "this host name is not allowed; give it to --allow-host, or set --api-key",
            )),
        }
    }

    /// An entry with a port allows only that port.
    fn lists(&self, authority: &str) -> bool {
        let forms = [authority, name_in(authority)];
        self.allow_host
            .iter()
            .any(|name| forms.iter().any(|it| it.eq_ignore_ascii_case(name.trim())))
    }
}

fn check_key(key: &str, header: Option<&str>) -> Result<(), ApiError> {
    let given = header.and_then(|header| header.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let why = match given {
        // How long two hashes take to compare tells nothing of the key.
        Some((_, given)) if Sha256::digest(given.trim()) == Sha256::digest(key) => return Ok(()),
        Some(_) => "the API key is wrong",
        None => "this server needs its API key, as \"Authorization: Bearer KEY\"",
    };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", why))
}

fn name_in(authority: &str) -> &str {
    match authority.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next(),
        None => authority.split(':').next(),
    }
    .unwrap_or_default()
}

fn is_unforgeable(name: &str) -> bool {
    name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(access: &Access, path: &str, headers: &[(&'static str, &str)]) -> &'static str {
        let parse = |&(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        let headers = headers.iter().map(parse).collect();
        access.check(path, &headers).err().map_or("allowed", |error| error.code)
    }

    #[test]
    fn only_our_own_page_may_ask() {
        let access = Access { api_key: None, allow_host: vec!["llm.example".into()] };
        for (host, origin, expected) in [
            ("localhost:8000", "http://localhost:8000", "allowed"),
            ("[::1]:8000", "http://[::1]:8000", "allowed"),
            ("127.0.0.1:8000", "https://LLM.example", "allowed"),
            ("llm.example:8000", "http://llm.example:8000", "allowed"),
            ("localhost:8000", "http://localhost:3000", "origin_not_allowed"),
            ("localhost:8000", "null", "origin_not_allowed"),
            ("localhost:8000", "https://llm.example.test", "origin_not_allowed"),
            ("rebound.test:8000", "http://rebound.test:8000", "host_not_allowed"),
        ] {
            let headers = [("host", host), ("origin", origin)];
            assert_eq!(verdict(&access, "/v1/models", &headers), expected, "{origin}");
        }
    }

    #[test]
    fn a_key_guards_all_but_the_probes_and_the_empty_page() {
        let access = Access { api_key: Some("secret".into()), allow_host: Vec::new() };
        for path in ["/", "/health", "/ready", "/assets/page.js"] {
            assert_eq!(verdict(&access, path, &[]), "allowed");
        }
        for (header, expected) in [
            ("Bearer secret", "allowed"),
            ("bearer secret", "allowed"),
            ("Bearer secre", "invalid_api_key"),
            ("secret", "invalid_api_key"),
        ] {
            let headers = [("host", "any.example"), ("authorization", header)];
            assert_eq!(verdict(&access, "/metrics", &headers), expected, "{header}");
        }
    }
}
