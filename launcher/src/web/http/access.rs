//! Access control: the API key, and checks of the `Origin` and `Host` headers.
//!
//! Loopback needs the header checks too, since a web page can send requests to any address.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::{HeaderMap, HeaderName, StatusCode};

use super::ApiError;
use super::cors::{AllowedOrigins, parse_origin};
use super::key::{ApiKey, KeyError, KeyOptions};

/// Anthropic's clients send the key in this header.
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

#[derive(clap::Args, Clone)]
pub struct AccessOptions {
    #[command(flatten)]
    key: KeyOptions,

    /// Listen beyond loopback without a key, for anyone who can reach the port
    #[arg(long, env = "CRYNUX_LAUNCH_NO_API_KEY")]
    no_api_key: bool,

    /// A name that clients or a proxy reach this server by, besides localhost and IP addresses
    #[arg(long, env = "CRYNUX_LAUNCH_ALLOW_HOST", value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,

    /// Let web pages from this origin use the server (CORS), such as http://localhost:3000; * is any
    #[arg(
        long,
        env = "CRYNUX_LAUNCH_ALLOW_ORIGIN",
        value_name = "ORIGIN",
        value_delimiter = ',',
        value_parser = parse_origin
    )]
    allow_origin: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(
        "other machines can reach {0}, so it needs a key: give --api-key, CRYNUX_LAUNCH_API_KEY \
         or --api-key-file, or --no-api-key to serve anyone"
    )]
    NoKey(SocketAddr),
}

/// The default has no key, and so may listen only on loopback.
#[derive(Clone, Default)]
pub struct Access {
    key: Option<ApiKey>,
    no_api_key: bool,
    allow_host: Vec<String>,
    pub(super) origins: AllowedOrigins,
}

impl AccessOptions {
    /// Reads the key, and refuses an address that lacks one before any work is done. An address
    /// that does not resolve is for [`super::Server::bind`] to report.
    pub fn for_listener(self, listen: &str) -> Result<Access, AccessError> {
        let Self { key, no_api_key, allow_host, allow_origin } = self;
        let access = Access {
            key: key.read()?,
            no_api_key,
            allow_host,
            origins: AllowedOrigins(allow_origin),
        };
        access.check_listen_addresses(&resolve(listen).unwrap_or_default())?;
        Ok(access)
    }
}

/// A bare port means that port on loopback.
pub(super) fn resolve(listen: &str) -> io::Result<Vec<SocketAddr>> {
    match listen.parse::<u16>() {
        Ok(port) => Ok(vec![(Ipv4Addr::LOCALHOST, port).into()]),
        Err(_) => listen.to_socket_addrs().map(Iterator::collect),
    }
}

impl Access {
    pub(super) fn check_listen_addresses(
        &self,
        addresses: &[SocketAddr],
    ) -> Result<(), AccessError> {
        match addresses.iter().find(|&&address| self.is_public_without_key(address)) {
            Some(&address) if !self.no_api_key => Err(AccessError::NoKey(address)),
            _ => Ok(()),
        }
    }

    pub(super) fn is_public_without_key(&self, address: SocketAddr) -> bool {
        self.key.is_none() && !address.ip().to_canonical().is_loopback()
    }

    pub(super) fn is_open_to_any_page(&self) -> bool {
        self.key.is_none() && self.origins.allows_any()
    }

    pub(super) fn check(&self, path: &str, headers: &HeaderMap) -> Result<(), ApiError> {
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let host = text(HOST).unwrap_or("localhost");
        if let Some(origin) = text(ORIGIN) {
            let authority = origin.split_once("://").map_or(origin, |(_, rest)| rest);
            let is_own = authority.eq_ignore_ascii_case(host) || self.allows_host(authority);
            if !is_own && !self.origins.allows(origin.as_bytes()) {
                let why = "a page on another origin may not use this server; give that origin to \
                           --allow-origin, or a proxy's name to --allow-host";
                return Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", why));
            }
        }
        if matches!(path, "/" | "/health" | "/ready") || path.starts_with("/assets/") {
            return Ok(());
        }
        match &self.key {
            Some(key) => check_key(key, text(AUTHORIZATION), text(API_KEY)),
            // DNS rebinding: a name's owner can point it at this machine and be the same origin.
            None if is_localhost_or_ip(host_name(host)) || self.allows_host(host) => Ok(()),
            None => Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "host_not_allowed",
                "this host name is not allowed; give it to --allow-host, or set --api-key",
            )),
        }
    }

    /// An entry with a port allows only that port.
    fn allows_host(&self, authority: &str) -> bool {
        let forms = [authority, host_name(authority)];
        self.allow_host
            .iter()
            .any(|name| forms.iter().any(|it| it.eq_ignore_ascii_case(name.trim())))
    }
}

fn check_key(
    key: &ApiKey,
    authorization: Option<&str>,
    api_key: Option<&str>,
) -> Result<(), ApiError> {
    let bearer = authorization.and_then(|header| header.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let why = match [bearer.map(|(_, given)| given), api_key] {
        given if given.iter().flatten().any(|given| key.matches(given)) => return Ok(()),
        [None, None] => {
            "this server needs its API key, as \"Authorization: Bearer KEY\" or \"x-api-key: KEY\""
        }
        _ => "the API key is wrong",
    };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", why))
}

fn host_name(authority: &str) -> &str {
    match authority.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next(),
        None => authority.split(':').next(),
    }
    .unwrap_or_default()
}

fn is_localhost_or_ip(name: &str) -> bool {
    name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(access: &Access, path: &str, headers: &[(&'static str, &str)]) -> &'static str {
        let parse = |&(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        let headers = headers.iter().map(parse).collect();
        access.check(path, &headers).err().map_or("allowed", |error| error.code)
    }

    #[test]
    fn only_loopback_goes_without_a_key() {
        let keyed = Access { key: ApiKey::parse("secret").ok(), ..Access::default() };
        let waived = Access { no_api_key: true, ..Access::default() };
        let allows = |access: &Access, listen| {
            access.check_listen_addresses(&resolve(listen).unwrap()).is_ok()
        };
        for listen in ["80", "localhost:80", "127.8.0.1:80", "[::1]:80", "[::ffff:127.0.0.1]:80"] {
            assert!(allows(&Access::default(), listen), "{listen}");
        }
        for listen in [
            "0.0.0.0:80",
            "0:80",
            "[::]:80",
            "192.0.2.1:80",
            "[2001:db8::1]:80",
            "[::ffff:0.0.0.0]:80",
            "[::ffff:192.0.2.1]:80",
        ] {
            let allowed = [&Access::default(), &keyed, &waived].map(|it| allows(it, listen));
            assert_eq!(allowed, [false, true, true], "{listen}");
        }
        let mixed = ["127.0.0.1:80", "192.0.2.1:80"].map(|it| it.parse().unwrap());
        assert!(Access::default().check_listen_addresses(&mixed).is_err());
    }

    #[test]
    fn other_origins_and_hosts_are_refused() {
        let access = Access { allow_host: vec!["llm.example".into()], ..Access::default() };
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
            assert_eq!(outcome(&access, "/v1/models", &headers), expected, "{origin}");
        }
    }

    #[test]
    fn a_key_guards_all_but_the_probes_and_the_empty_page() {
        let access = Access { key: ApiKey::parse("secret").ok(), ..Access::default() };
        for path in ["/", "/health", "/ready", "/assets/page.js"] {
            assert_eq!(outcome(&access, path, &[]), "allowed");
        }
        for (header, expected) in [
            ("Bearer secret", "allowed"),
            ("bearer secret", "allowed"),
            ("Bearer secre", "invalid_api_key"),
            ("secret", "invalid_api_key"),
        ] {
            let headers = [("host", "any.example"), ("authorization", header)];
            assert_eq!(outcome(&access, "/metrics", &headers), expected, "{header}");
        }
        for (key, expected) in [("secret", "allowed"), ("secre", "invalid_api_key")] {
            let headers = [("authorization", "Bearer other"), ("x-api-key", key)];
            assert_eq!(outcome(&access, "/v1/messages", &headers), expected, "{key}");
        }
    }
}
