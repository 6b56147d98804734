//! A running `serve`, and a plain HTTP client for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::Value;

use crate::{Launch, Process, Running};

/// Far above any real answer: it only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(300);

pub struct Served {
    pub launch: Running,
    pub address: SocketAddr,
    pub url: String,
}

/// An answer whose head has come. Dropping it hangs up.
pub struct Reply {
    pub status: u16,
    head: String,
    rest: BufReader<TcpStream>,
}

impl Served {
    /// `launch` is `serve` with any options but `--listen`.
    pub fn start(launch: Launch) -> Self {
        let mut launch = launch.option("--listen", "127.0.0.1:0").start();
        let address = |launch: &Running| -> Option<SocketAddr> {
            launch.stderr().split_once("listening on http://")?.1.split_once('\n')?.0.parse().ok()
        };
        launch.wait_until(|launch| address(launch).is_some());
        let address = address(&launch).unwrap();
        Self { launch, address, url: format!("http://{address}") }
    }

    /// Sends a request without waiting for anything.
    pub fn send(&self, line: &str, headers: &[&str], body: &[u8]) -> TcpStream {
        let mut head = format!("{line} HTTP/1.1\r\nConnection: close\r\n");
        if !headers.iter().any(|header| header.starts_with("Host:")) {
            head += &format!("Host: {}\r\n", self.address);
        }
        head += &format!("Content-Length: {}\r\n", body.len());
        headers.iter().for_each(|header| head += &format!("{header}\r\n"));
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.write_all(&[head.as_bytes(), b"\r\n", body].concat()).unwrap();
        stream
    }

    pub fn get(&self, path: &str) -> Reply {
        Reply::from(self.send(&format!("GET {path}"), &[], b""))
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::from(self.send(&format!("POST {path}"), &[], body.to_string().as_bytes()))
    }

    pub fn wait_until_ready(&mut self) {
        while self.get("/ready").status != 200 {
            self.launch.wait_until(|_| true);
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    pub fn ranks(&self) -> Vec<Process> {
        self.launch.descendants()
    }
}

impl From<TcpStream> for Reply {
    fn from(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        let (mut rest, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(rest.read_line(&mut head).unwrap(), 0, "the server hung up: {head}");
        }
        Self { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head, rest }
    }
}

impl Reply {
    /// `name` is in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The next piece of a chunked body.
    pub fn chunk(&mut self) -> Option<String> {
        let mut line = String::new();
        self.rest.read_line(&mut line).unwrap();
        let size = usize::from_str_radix(line.trim(), 16).expect("the body is cut short");
        let mut bytes = vec![0; size + 2];
        self.rest.read_exact(&mut bytes).unwrap();
        bytes.truncate(size);
        (size > 0).then(|| String::from_utf8(bytes).unwrap())
    }

    pub fn text(mut self) -> String {
        if self.header("transfer-encoding").is_some() {
            return std::iter::from_fn(|| self.chunk()).collect();
        }
        std::io::read_to_string(self.rest).unwrap()
    }

    pub fn json(self) -> Value {
        let text = self.text();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error}:\n{text}"))
    }

    /// The rest of a stream's events. `[DONE]` comes as a string.
    pub fn events(self) -> Vec<Value> {
        let parse = |data: &str| serde_json::from_str(data).unwrap_or_else(|_| data.into());
        self.text().lines().filter_map(|line| line.strip_prefix("data: ")).map(parse).collect()
    }
}
