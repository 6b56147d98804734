//! `--allow-origin`: the web pages elsewhere that may use the server.

use std::time::Duration;

use axum::http::{HeaderValue, Method, Uri};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

const ANY: &str = "*";
const PREFLIGHT_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone, Default)]
pub struct AllowedOrigins(pub Vec<String>);

/// Reads an origin as it is copied from a browser's address bar, and gives it as browsers send it.
pub fn parse_origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_bare =
        |uri: Uri| uri.scheme().is_some() && uri.path_and_query().is_none_or(|it| it == "/");
    if origin != ANY && (origin.contains(ANY) || !origin.parse().is_ok_and(is_bare)) {
        return Err("expected an origin such as http://localhost:3000, or * for all");
    }
    let default_port = if origin.starts_with("https:") { ":443" } else { ":80" };
    Ok(origin.strip_suffix(default_port).unwrap_or(&origin).into())
}

impl AllowedOrigins {
    pub fn allows(&self, origin: &[u8]) -> bool {
        self.allows_any() || self.0.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(origin))
    }

    pub fn allows_any(&self) -> bool {
        self.0.iter().any(|origin| origin == ANY)
    }

    /// It answers preflight requests itself, since they carry no key.
    pub fn layer(&self) -> Option<CorsLayer> {
        let origins = self.clone();
        let allows = move |origin: &HeaderValue, _: &_| origins.allows(origin.as_bytes());
        let layer = CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(allows))
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .allow_private_network(true)
            .expose_headers(Any)
            .max_age(PREFLIGHT_LIFETIME);
        (!self.0.is_empty()).then_some(layer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_a_scheme_a_host_and_perhaps_a_port() {
        for (text, origin) in [
            ("*", "*"),
            (" HTTP://Localhost:3000/", "http://localhost:3000"),
            ("https://chat.example:443", "https://chat.example"),
            ("app://obsidian.md", "app://obsidian.md"),
        ] {
            assert_eq!(parse_origin(text).as_deref(), Ok(origin));
        }
        for text in
            ["", "localhost:3000", "chat.example", "https://*.example", "http://a.test/chat"]
        {
            assert!(parse_origin(text).is_err(), "{text}");
        }
    }
}
