//! A mock hub on loopback. Like the real one, it redirects small files within itself and weights to
//! a storage server of another origin.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const MODEL: &str = "owner/tiny";
/// Redirected to [`MODEL`], as the hub does with a former name or another letter case.
pub const OLD_NAME: &str = "owner/former";

#[derive(Default)]
pub struct State {
    pub main: String,
    /// The other branches and tags, by their names in a URL.
    pub refs: BTreeMap<&'static str, String>,
    /// Commits that the hub does not list by their hash. It lists every other, with the same files.
    pub lost_commits: Vec<String>,
    pub files: BTreeMap<String, Vec<u8>>,
    pub gated: bool,
    pub lists_hashes: bool,
    /// How the storage server treats its next requests, the last first.
    pub faults: Vec<Fault>,
    /// The status and headers that the next requests for such a path get, the last first.
    pub error_responses: Vec<(&'static str, &'static str)>,
    /// What the hub adds to the reported size of a weight file.
    pub extra_size: u64,
    pub requests: Vec<LoggedRequest>,
    storage: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    CutAfter(usize),
    Stall,
    Unavailable,
    FlipAByte,
    IgnoreRange,
}

#[derive(Clone, Debug)]
pub struct LoggedRequest {
    pub path: String,
    pub offset: usize,
    /// The end of the range, if it has one.
    pub last: Option<usize>,
    pub has_token: bool,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start() -> MockHub {
        let state = Arc::new(Mutex::new(State { main: "a".repeat(40), ..State::default() }));
        let hub = MockHub { endpoint: listen(&state), state };
        hub.state().storage = listen(&hub.state);
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn listen(state: &Arc<Mutex<State>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, state) = (listener.local_addr().unwrap(), Arc::clone(state));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let state = Arc::clone(&state);
            thread::spawn(move || serve(stream, &state));
        }
    });
    format!("http://{address}")
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    let request = LoggedRequest {
        path: lines[0].split(' ').nth(1).unwrap().into(),
        offset: range.map_or(0, |(first, _)| first.parse().unwrap()),
        last: range.and_then(|(_, last)| last.parse().ok()),
        has_token: header("authorization: Bearer ") == Some("secret"),
    };
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let fault = if request.path.starts_with("/storage/") { state.faults.pop() } else { None };
    let (head, body) = match state.error_responses.pop_if(|(path, _)| request.path.contains(*path))
    {
        Some((_, head)) => (head.into(), Vec::new()),
        None => state.respond(&request, fault),
    };
    drop(state);

    write!(
        stream,
        "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        body.len()
    )?;
    match fault {
        _ if lines[0].starts_with("HEAD") => Ok(()),
        Some(Fault::CutAfter(bytes)) => stream.write_all(&body[..bytes]),
        Some(Fault::Stall) => io::copy(&mut stream, &mut io::sink()).map(drop),
        _ => stream.write_all(&body),
    }
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

fn blob_id(bytes: &[u8]) -> String {
    format!("{:x}", Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()))
}

impl State {
    fn listed(&self, (name, bytes): (&String, &Vec<u8>)) -> Value {
        if !self.lists_hashes {
            return json!({"rfilename": name});
        }
        let large = json!({"sha256": format!("{:x}", Sha256::digest(bytes))});
        let lfs = is_weights(name).then_some(large);
        json!({"rfilename": name, "size": bytes.len(), "blobId": blob_id(bytes), "lfs": lfs})
    }

    fn respond(&self, request: &LoggedRequest, fault: Option<Fault>) -> (String, Vec<u8>) {
        let bare = |head: &str| (head.to_owned(), Vec::new());
        if request.path.contains(OLD_NAME) {
            return bare(&format!(
                "307 Moved\r\nlocation: {}",
                request.path.replace(OLD_NAME, MODEL)
            ));
        }
        if let Some(revision) = request.path.strip_prefix(&format!("/api/models/{MODEL}/revision/"))
        {
            let revision = revision.trim_end_matches("?blobs=true");
            let siblings: Vec<_> = self.files.iter().map(|file| self.listed(file)).collect();
            let is_commit = revision.len() == 40 && !self.lost_commits.contains(&revision.into());
            let commit = match self.refs.get(revision) {
                Some(commit) => commit,
                None if revision == "main" => &self.main,
                None if is_commit => revision,
                None => return bare("404 No\r\nx-error-code: RevisionNotFound"),
            };
            return (
                "200 OK".into(),
                json!({"sha": commit, "siblings": siblings}).to_string().into(),
            );
        }
        if let Some(rest) = request.path.strip_prefix(&format!("/{MODEL}/resolve/")) {
            let name = rest.split_once('/').unwrap().1;
            return match self.files.get(name) {
                _ if self.gated && !request.has_token => bare("401 No\r\nx-error-code: GatedRepo"),
                None => bare("404 No"),
                Some(bytes) if is_weights(name) => bare(&format!(
                    "302 Found\r\nlocation: {}/storage/{name}\r\nx-linked-etag: \"{:x}\"\r\n\
                     x-linked-size: {}",
                    self.storage,
                    Sha256::digest(bytes),
                    bytes.len() as u64 + self.extra_size
                )),
                Some(bytes) => bare(&format!(
                    "307 Found\r\nlocation: /small/{name}\r\nx-linked-etag: \"{}\"",
                    blob_id(bytes)
                )),
            };
        }
        let name = request.path.strip_prefix("/storage/").or(request.path.strip_prefix("/small/"));
        let Some(mut bytes) = name.and_then(|name| self.files.get(name).cloned()) else {
            return bare("401 No");
        };
        if fault == Some(Fault::FlipAByte) {
            *bytes.last_mut().unwrap() ^= 1;
        }
        match fault {
            Some(Fault::Unavailable) => bare("503 Unavailable"),
            Some(Fault::IgnoreRange) => ("200 OK".into(), bytes),
            _ if request.offset > 0 || request.last.is_some() => {
                let last = request.last.unwrap_or(bytes.len() - 1);
                ("206 Part".into(), bytes[request.offset..=last].into())
            }
            _ => ("200 OK\r\netag: \"opaque\"".into(), bytes),
        }
    }
}
