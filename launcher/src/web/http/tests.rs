//! Tests a server that has few connections against clients that are slow to read.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use axum::Router;
use axum::routing::get;

use super::{Access, Server};

const CONNECTIONS: usize = 6;
/// More than the kernel buffers for a connection.
const RESPONSE_BYTES: usize = 32 << 20;

/// Returns once the response has begun, with its status.
fn request(address: SocketAddr, line: &str) -> (String, TcpStream) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(format!("{line} HTTP/1.1\r\nConnection: close\r\n\r\n").as_bytes()).unwrap();
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    (String::from_utf8_lossy(&start[9..]).into(), stream)
}

#[test]
fn slow_readers_of_work_keep_their_connections_and_others_are_evicted() {
    let handler = || async { vec![0_u8; RESPONSE_BYTES] };
    let mut server = Server::bind("0", &Access::default()).unwrap();
    server.connections = CONNECTIONS;
    let address = server.address();
    let _running = server.spawn(Router::new().route("/large", get(handler).post(handler)));

    let work = [(); 5].map(|()| request(address, "POST /large"));
    assert_eq!(work.each_ref().map(|it| &it.0), ["200", "200", "200", "200", "429"]);
    let unread = [(); 2 * CONNECTIONS].map(|()| request(address, "GET /large"));
    assert!(unread.iter().all(|(status, _)| status == "200"));
    for (_, mut stream) in work.into_iter().take(4) {
        let bytes = std::io::copy(&mut stream, &mut std::io::sink()).unwrap();
        assert!(bytes > RESPONSE_BYTES as u64, "{bytes}");
    }
    assert_eq!(request(address, "POST /large").0, "200");
}
