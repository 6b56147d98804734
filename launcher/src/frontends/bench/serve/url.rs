//! A server's address, in the forms that people paste.

use std::fmt;
use std::str::FromStr;

use ureq::http::Uri;

/// The base of the API's routes, such as `http://127.0.0.1:8000/v1`.
#[derive(Clone, Debug)]
pub struct ApiUrl(String);

impl FromStr for ApiUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "it must be an address such as http://127.0.0.1:8000";
        let text = if text.contains("://") { text.into() } else { format!("http://{text}") };
        let uri: Uri = text.parse().or(Err(FORM))?;
        let (Some(scheme @ ("http" | "https")), Some(authority), None) =
            (uri.scheme_str(), uri.authority(), uri.query())
        else {
            return Err(FORM);
        };
        if authority.as_str().contains('@') {
            return Err("it must not hold a user or a password; use --api-key");
        }
        // A port that is not a number would be taken for none.
        let has_bad_port = authority.as_str() != authority.host() && authority.port().is_none();
        if authority.host().is_empty() || has_bad_port {
            return Err(FORM);
        }
        let path = uri.path().trim_end_matches('/');
        Ok(Self(match path.strip_suffix("/chat/completions") {
            Some(base) => format!("{scheme}://{authority}{base}"),
            None => format!("{scheme}://{authority}{}/v1", path.trim_end_matches("/v1")),
        }))
    }
}

impl fmt::Display for ApiUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_a_base_and_a_whole_route_name_the_same_api() {
        let base = |text: &str| text.parse::<ApiUrl>().map(|url| url.0);
        for text in ["a:1", "http://a:1/", "http://a:1/v1/", "http://a:1/v1/chat/completions"] {
            assert_eq!(base(text).unwrap(), "http://a:1/v1", "{text}");
        }
        assert_eq!(base("https://[::1]/llm").unwrap(), "https://[::1]/llm/v1");
        assert_eq!(base("http://a/v4/chat/completions").unwrap(), "http://a/v4");
        for text in ["", ":80", "ftp://a", "a b", "a:99999", "a:x", "a/?b", "http://me:secret@a"] {
            assert!(base(text).is_err(), "{text}");
        }
    }
}
