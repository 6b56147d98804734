//! The three questions that we ask the hub: a commit's files, a file's hash, and its bytes.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy, ProxyProtocol};

use super::cache::Names;
use super::retry::{Failure, Retries, passing};
use super::settings::Settings;
use super::{HubError, validate};

const MAX_REDIRECTS: usize = 10;
const LISTING_LIMIT: u64 = 64 << 20;

pub(super) struct Client<'a> {
    agent: Agent,
    pub retries: Retries<'a>,
    pub settings: &'a Settings,
    pub model: &'a str,
}

pub(super) struct Listing {
    pub commit: String,
    pub names: Names,
    pub files: Vec<Listed>,
}

/// A mirror may give nothing but the name.
#[derive(Deserialize)]
pub(super) struct Listed {
    #[serde(rename = "rfilename")]
    pub name: String,
    pub size: Option<u64>,
    #[serde(rename = "blobId")]
    pub blob_id: Option<String>,
    pub lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
pub(super) struct LargeFile {
    pub sha256: Option<String>,
}

pub(super) struct RemoteFile {
    pub name: String,
    /// The SHA-256 of a large file's bytes, or the Git blob id of a small one.
    pub hash: String,
    pub size: u64,
    path: String,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, model: &'a str) -> Result<Client<'a>, HubError> {
        let Some(endpoint) = origin(&settings.endpoint) else {
            return Err(HubError::Setting("HF_ENDPOINT must be an http:// or https:// address"));
        };
        if settings.token.iter().any(|token| !token.bytes().all(|b| b.is_ascii_graphic())) {
            return Err(HubError::Setting("the Hugging Face token has spaces or odd characters"));
        }
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let patience = Some(settings.patience);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("crynux-launch/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            // `request` follows them, to read each hop's headers and to choose its proxy and token.
            .max_redirects(0)
            .timeout_resolve(patience)
            .timeout_connect(Some(settings.patience.min(Duration::from_secs(15))))
            .timeout_send_request(patience)
            .timeout_recv_response(patience)
            .timeout_per_read(patience);
        let retries = Retries::new(settings, endpoint);
        Ok(Client { agent: config.build().new_agent(), retries, settings, model })
    }

    pub fn list(&self, revision: &str) -> Result<Listing, HubError> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Listed>,
        }

        let path = format!("/api/models/{}/revision/{revision}?blobs=true", self.model);
        let json = self.retries.run(self.model, || {
            let body = self.request(Method::GET, &path, 0, None)?.into_body();
            body.into_with_config().limit(LISTING_LIMIT).read_to_vec().map_err(passing)
        })?;
        match serde_json::from_slice::<Info>(&json) {
            Ok(Info { sha, siblings }) if validate::is_hash(&sha) => Ok(Listing {
                commit: sha,
                names: siblings.iter().map(|file| file.name.clone()).collect(),
                files: siblings,
            }),
            _ => {
                Err(HubError::BadAnswer { what: self.model.into(), problem: "is no list of files" })
            }
        }
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile, HubError> {
        let path = format!("/{}/resolve/{commit}/{}", self.model, validate::url_path(name));
        let what = self.naming(name);
        let answer =
            self.retries.run(&what, || self.request(Method::HEAD, &path, 0, Some(name)))?;
        let either = |linked, plain| header(&answer, linked).or(header(&answer, plain));
        let hash = either("x-linked-etag", "etag")
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        match hash.filter(|hash| validate::is_hash(hash)).zip(size) {
            Some((hash, size)) => {
                Ok(RemoteFile { name: name.into(), hash: hash.into(), size, path })
            }
            None => Err(HubError::BadAnswer { what, problem: "lacks its checksum or size" }),
        }
    }

    /// The file's bytes and where they start: at `offset`, or at 0 if the server has no ranges.
    pub fn read(&self, file: &RemoteFile, offset: u64) -> Result<(u64, impl Read), Failure> {
        let answer = self.request(Method::GET, &file.path, offset, Some(&file.name))?;
        let start = if answer.status() == 206 { offset } else { 0 };
        Ok((start, answer.into_body().into_reader()))
    }

    pub fn naming(&self, file: &str) -> String {
        format!("{file} of {}", self.model)
    }

    /// A request about one `file`, or about the model as a whole.
    fn request(
        &self,
        method: Method,
        path: &str,
        offset: u64,
        file: Option<&str>,
    ) -> Result<Response<Body>, Failure> {
        let mut url = format!("{}{path}", self.settings.endpoint);
        let mut linked_tag = None;
        for _ in 0..MAX_REDIRECTS {
            let mut answer = self.send(&method, &url, offset, file.is_none())?;
            // The hub states the checksum on its redirect; the storage behind it has other tags.
            linked_tag = linked_tag.or(answer.headers().get("x-linked-etag").cloned());
            if let Some(tag) = &linked_tag {
                answer.headers_mut().insert("x-linked-etag", tag.clone());
            }
            let is_described = method == Method::HEAD && header(&answer, "x-linked-size").is_some();
            let (model, code) = (self.model.to_owned(), header(&answer, "x-error-code"));
            match (answer.status().as_u16(), header(&answer, "location"), file) {
                (200 | 206, ..) => return Ok(answer),
                (300..=399, ..) if is_described => return Ok(answer),
                (300..=399, Some(location), _) => url = redirected(&url, location),
                // The hub answers 401 for a model that does not exist, as for a private one.
                // A mirror may answer 403.
                (status @ (401 | 403 | 404), _, None) if code != Some("GatedRepo") => {
                    Err(HubError::NotFound { model, status, advice: self.advice_if_unknown() })?
                }
                (401 | 403, ..) if self.is_hub(&url) => {
                    Err(HubError::Denied(model, self.settings.token_advice()))?
                }
                (404, _, Some(file)) => Err(HubError::NoFile { model, file: file.into() })?,
                _ => return Err(Failure::of_answer(answer.status(), answer.headers())),
            }
        }
        Err(passing("too many redirects"))
    }

    /// A token is brought up only for a name that looks like a private model's: it has an owner, and
    /// that is no folder here.
    fn advice_if_unknown(&self) -> String {
        match self.model.split_once('/') {
            None => "check the spelling, and the folder that this runs in".into(),
            Some((owner, name)) if Path::new(owner).is_dir() => {
                format!("check the spelling, since the folder {owner} has no {name}")
            }
            Some(_) => {
                format!(
                    "check the spelling; only for a private model, {}",
                    self.settings.token_advice()
                )
            }
        }
    }

    fn send(
        &self,
        method: &Method,
        url: &str,
        offset: u64,
        is_short: bool,
    ) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = self.settings.token.as_ref().filter(|_| self.is_hub(url)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let request = request.body(()).map_err(passing)?;
        let proxy = self.proxy_for(request.uri())?;
        let whole_body = is_short.then_some(self.settings.patience * 4);
        let request =
            self.agent.configure_request(request).proxy(proxy).timeout_recv_body(whole_body);
        self.agent.run(request.build()).map_err(passing)
    }

    fn is_hub(&self, url: &str) -> bool {
        origin(url) == origin(&self.settings.endpoint)
    }

    fn proxy_for(&self, uri: &Uri) -> Result<Option<Proxy>, HubError> {
        let (scheme, host) = (uri.scheme_str().unwrap_or_default(), uri.host().unwrap_or_default());
        match self.settings.proxies.serving(scheme, host).map(Proxy::new) {
            None => Ok(None),
            Some(Ok(proxy))
                if matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) =>
            {
                Ok(Some(proxy))
            }
            Some(_) => Err(HubError::Setting(
                "the proxy is not an HTTP one (SOCKS is not supported); set HTTPS_PROXY=http://HOST:PORT",
            )),
        }
    }
}

fn header<'a>(answer: &'a Response<Body>, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// Scheme, host and port, without any password.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
    Some(format!("{scheme}://{}{port}", uri.host()?.to_lowercase()))
}

fn redirected(url: &str, location: &str) -> String {
    if origin(location).is_some() {
        location.into()
    } else if location.starts_with("//") {
        format!("{}:{location}", url.split(':').next().unwrap_or_default())
    } else if location.starts_with('/') {
        format!("{}{location}", origin(url).unwrap_or_default())
    } else {
        let without_query = url.split('?').next().unwrap_or(url);
        format!("{}/{location}", without_query.rsplit_once('/').unwrap_or_default().0)
    }
}
