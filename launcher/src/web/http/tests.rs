//! A server with few connections, and clients that are slow to read.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use axum::Router;
use axum::routing::get;

use super::{Access, Server};

const CONNECTIONS: usize = 6;
/// More than the kernel buffers for a connection.
const ANSWER_BYTES: usize = 32 << 20;

/// Returns once the answer has begun, with its status.
fn ask(address: SocketAddr, line: &str) -> (String, TcpStream) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(format!("{line} HTTP/1.1\r\nConnection: close\r\n\r\n").as_bytes()).unwrap();
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    (String::from_utf8_lossy(&start[9..]).into(), stream)
}

#[test]
fn unread_work_is_never_cut_off_and_other_unread_answers_make_room() {
    let answer = || async { vec![0_u8; ANSWER_BYTES] };
    let mut server = Server::bind("0", &Access::default()).unwrap();
    server.connections = CONNECTIONS;
    let address = server.address();
    let _running = server.spawn(Router::new().route("/large", get(answer).post(answer)));

    let work = [(); 5].map(|()| ask(address, "POST /large"));
    assert_eq!(work.each_ref().map(|it| &it.0), ["200", "200", "200", "200", "429"]);
    let unread = [(); 2 * CONNECTIONS].map(|()| ask(address, "GET /large"));
    assert!(unread.iter().all(|(status, _)| status == "200"));
    for (_, mut stream) in work.into_iter().take(4) {
        let bytes = std::io::copy(&mut stream, &mut std::io::sink()).unwrap();
        assert!(bytes > ANSWER_BYTES as u64, "{bytes}");
    }
    assert_eq!(ask(address, "POST /large").0, "200");
}
