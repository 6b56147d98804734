//! A web server on loopback, to stand in for the relay, the hub or a proxy.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// The status with any headers after it, and the body.
pub type Answer = (String, Vec<u8>);

pub struct Web {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Web {
    /// `answer` gets the path. A client that takes the server for a proxy is tunnelled to it.
    pub fn start(answer: impl Fn(&str) -> Answer + Copy + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let web = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let requests = web.requests.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let requests = requests.clone();
                thread::spawn(move || serve(&stream, &requests, answer));
            }
        });
        web
    }

    pub fn agreeable() -> Self {
        Self::start(|_| ("200 OK".into(), b"{}".into()))
    }

    /// Each as its method and path.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn serve(
    mut stream: &TcpStream,
    requests: &Mutex<Vec<String>>,
    answer: impl Fn(&str) -> Answer,
) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some((request, _)) = lines.first().and_then(|line| line.rsplit_once(' ')) else {
        return Ok(());
    };
    requests.lock().unwrap().push(request.into());
    let (method, path) = request.split_once(' ').unwrap();
    if method == "CONNECT" {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        return serve(stream, requests, answer);
    }
    let (head, body) = answer(path);
    write!(
        stream,
        "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        body.len()
    )?;
    stream.write_all(if method == "HEAD" { &[] } else { &body })
}
