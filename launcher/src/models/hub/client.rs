//! The HTTP client for the hub: a commit's file list, a file's metadata, and its bytes.

use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Method, Request, Response, Uri};
use ureq::{Agent, Body, Proxy, ProxyProtocol};

use super::cache::FileNames;
use super::retry::{RequestError, RetryPolicy, transient};
use super::revision::Revision;
use super::settings::HubSettings;
use super::{HubError, validate};
use crate::util::http_client;

const MAX_REDIRECTS: usize = 10;
const LISTING_LIMIT: u64 = 64 << 20;

pub(super) struct Client<'a> {
    agent: Agent,
    pub retries: RetryPolicy<'a>,
    pub settings: &'a HubSettings,
    pub model: &'a str,
}

pub(super) struct RepoListing {
    pub commit: String,
    pub names: FileNames,
    pub files: Vec<RepoSibling>,
}

/// One file in a repository's listing. A mirror may send only the name.
#[derive(Deserialize)]
pub(super) struct RepoSibling {
    #[serde(rename = "rfilename")]
    pub name: String,
    pub size: Option<u64>,
    #[serde(rename = "blobId")]
    pub blob_id: Option<String>,
    pub lfs: Option<LfsInfo>,
}

#[derive(Deserialize)]
pub(super) struct LfsInfo {
    pub sha256: Option<String>,
}

pub(super) struct FileMetadata {
    pub name: String,
    /// The SHA-256 of a large file's bytes, or the Git blob id of a small one.
    pub hash: String,
    pub size: u64,
    path: String,
}

/// What a request asks for, which decides what a refusal means.
#[derive(Clone, Copy)]
enum Resource<'a> {
    Listing(&'a Revision),
    File(&'a str),
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a HubSettings, model: &'a str) -> Result<Client<'a>, HubError> {
        let Some(endpoint) = origin(&settings.endpoint) else {
            return Err(HubError::Setting("HF_ENDPOINT must be an http:// or https:// address"));
        };
        if settings.token.iter().any(|token| !token.bytes().all(|b| b.is_ascii_graphic())) {
            return Err(HubError::Setting(
                "the Hugging Face token contains spaces or non-ASCII characters",
            ));
        }
        let timeout = Some(settings.timeout);
        let config = http_client::config()
            // `request` follows redirects itself, to read each hop's headers and to choose its
            // proxy and token.
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(Some(settings.timeout.min(Duration::from_secs(15))))
            .timeout_send_request(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout);
        let retries = RetryPolicy::new(settings, endpoint);
        Ok(Client { agent: config.build().new_agent(), retries, settings, model })
    }

    pub fn list_repo(&self, revision: &Revision) -> Result<RepoListing, HubError> {
        let listing = self.request_listing(revision);
        let (Err(HubError::RevisionNotFound { .. }), Revision::Commit(commit)) =
            (&listing, revision)
        else {
            return listing;
        };
        // A mirror may list a commit only under the name of its branch.
        match self.request_listing(&self.settings.branch()?) {
            Ok(of_branch) if of_branch.commit == *commit => Ok(of_branch),
            Ok(_) | Err(HubError::RevisionNotFound { .. }) => listing,
            Err(error) => Err(error),
        }
    }

    fn request_listing(&self, revision: &Revision) -> Result<RepoListing, HubError> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<RepoSibling>,
        }

        let (segment, listing) = (revision.url_segment(), Resource::Listing(revision));
        let path = format!("/api/models/{}/revision/{segment}?blobs=true", self.model);
        let json = self.retries.run(self.model, || {
            let body = self.request(Method::GET, &path, None, listing)?.into_body();
            body.into_with_config().limit(LISTING_LIMIT).read_to_vec().map_err(transient)
        })?;
        let bad_response = |problem| HubError::BadResponse { what: self.model.into(), problem };
        match serde_json::from_slice::<Info>(&json) {
            Ok(Info { sha, .. }) if matches!(revision, Revision::Commit(asked) if *asked != sha) => {
                Err(bad_response("is of another commit than the one asked for"))
            }
            Ok(Info { sha, siblings }) if validate::is_hash(&sha) => Ok(RepoListing {
                commit: sha,
                names: siblings.iter().map(|file| file.name.clone()).collect(),
                files: siblings,
            }),
            _ => Err(bad_response("is not a list of files")),
        }
    }

    /// Lists `commit`, which is what the cache has for `revision`.
    pub fn list_cached(&self, commit: &str, revision: &Revision) -> Result<RepoListing, HubError> {
        self.list_repo(&Revision::Commit(commit.into())).map_err(|error| match (error, revision) {
            (HubError::RevisionNotFound { model, revision: commit }, Revision::Ref(_)) => {
                HubError::CommitGone { update: revision.update_command(&model), model, commit }
            }
            (error, _) => error,
        })
    }

    pub fn file_metadata(&self, commit: &str, name: &str) -> Result<FileMetadata, HubError> {
        let path = format!("/{}/resolve/{commit}/{}", self.model, validate::url_path(name));
        let what = self.label(name);
        let response = self
            .retries
            .run(&what, || self.request(Method::HEAD, &path, None, Resource::File(name)))?;
        let either = |linked, plain| header(&response, linked).or(header(&response, plain));
        let hash = either("x-linked-etag", "etag")
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        match hash.filter(|hash| validate::is_hash(hash)).zip(size) {
            Some((hash, size)) => {
                Ok(FileMetadata { name: name.into(), hash: hash.into(), size, path })
            }
            None => Err(HubError::BadResponse { what, problem: "lacks its checksum or size" }),
        }
    }

    /// The file's bytes and where they start: at `offset`, or at 0 if the server has no ranges.
    pub fn read(&self, file: &FileMetadata, offset: u64) -> Result<(u64, impl Read), RequestError> {
        self.read_to(file, offset, None)
    }

    /// Fills `bytes`, which is not empty, from `offset` in the file.
    pub fn read_range(
        &self,
        file: &FileMetadata,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<(), HubError> {
        let last = offset + bytes.len() as u64 - 1;
        self.retries.run(&self.label(&file.name), || {
            let (start, mut body) = self.read_to(file, offset, Some(last))?;
            let skipped = io::copy(&mut body.by_ref().take(offset - start), &mut io::sink());
            skipped.and_then(|_| body.read_exact(bytes)).map_err(transient)
        })
    }

    fn read_to(
        &self,
        file: &FileMetadata,
        offset: u64,
        last: Option<u64>,
    ) -> Result<(u64, impl Read + use<>), RequestError> {
        let range = match last {
            Some(last) => Some(format!("bytes={offset}-{last}")),
            None => (offset > 0).then(|| format!("bytes={offset}-")),
        };
        let resource = Resource::File(&file.name);
        let response = self.request(Method::GET, &file.path, range.as_deref(), resource)?;
        let start = if response.status() == 206 { offset } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    pub fn label(&self, file: &str) -> String {
        format!("{file} of {}", self.model)
    }

    /// Sends a request and follows its redirects.
    fn request(
        &self,
        method: Method,
        path: &str,
        range: Option<&str>,
        resource: Resource,
    ) -> Result<Response<Body>, RequestError> {
        let mut url = format!("{}{path}", self.settings.endpoint);
        let mut linked_tag = None;
        let is_api_call = matches!(resource, Resource::Listing(_));
        for _ in 0..MAX_REDIRECTS {
            let mut response = self.send(&method, &url, range, is_api_call)?;
            // The hub states the checksum on its redirect; the storage behind it has other tags.
            linked_tag = linked_tag.or(response.headers().get("x-linked-etag").cloned());
            if let Some(tag) = &linked_tag {
                response.headers_mut().insert("x-linked-etag", tag.clone());
            }
            let has_metadata =
                method == Method::HEAD && header(&response, "x-linked-size").is_some();
            let (model, code) = (self.model.to_owned(), header(&response, "x-error-code"));
            match (response.status().as_u16(), header(&response, "location"), resource) {
                (200 | 206, ..) => return Ok(response),
                (300..=399, ..) if has_metadata => return Ok(response),
                (300..=399, Some(location), _) => url = resolve_redirect(&url, location),
                // A mirror may send no code, but a repository without `main` is rare.
                (404, _, Resource::Listing(revision))
                    if code == Some("RevisionNotFound")
                        || code.is_none() && *revision != Revision::main() =>
                {
                    Err(HubError::RevisionNotFound { model, revision: revision.to_string() })?
                }
                // The hub returns 401 for a model that does not exist, as for a private one. A
                // mirror may return 403.
                (status @ (401 | 403 | 404), _, Resource::Listing(_))
                    if code != Some("GatedRepo") =>
                {
                    Err(HubError::RepoNotFound { model, status, advice: self.not_found_advice() })?
                }
                (401 | 403, ..) if self.is_hub(&url) => {
                    Err(HubError::AccessDenied(model, self.settings.token_advice()))?
                }
                (404, _, Resource::File(file)) => {
                    Err(HubError::FileNotFound { model, file: file.into() })?
                }
                _ => {
                    return Err(RequestError::from_response(response.status(), response.headers()));
                }
            }
        }
        Err(transient("too many redirects"))
    }

    /// Suggests a token only if the name could be a private model's: it has an owner, which is not
    /// a local folder.
    fn not_found_advice(&self) -> String {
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
        range: Option<&str>,
        is_api_call: bool,
    ) -> Result<Response<Body>, RequestError> {
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = self.settings.token.as_ref().filter(|_| self.is_hub(url)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("range", range);
        }
        let request = request.body(()).map_err(transient)?;
        let proxy = self.proxy_for(request.uri())?;
        let body_timeout = is_api_call.then_some(self.settings.timeout * 4);
        let request =
            self.agent.configure_request(request).proxy(proxy).timeout_recv_body(body_timeout);
        self.agent.run(request.build()).map_err(transient)
    }

    fn is_hub(&self, url: &str) -> bool {
        origin(url) == origin(&self.settings.endpoint)
    }

    fn proxy_for(&self, uri: &Uri) -> Result<Option<Proxy>, HubError> {
        let (scheme, host) = (uri.scheme_str().unwrap_or_default(), uri.host().unwrap_or_default());
        match self.settings.proxies.for_host(scheme, host).map(Proxy::new) {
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

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Scheme, host and port, without any password.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
    Some(format!("{scheme}://{}{port}", uri.host()?.to_lowercase()))
}

fn resolve_redirect(url: &str, location: &str) -> String {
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
