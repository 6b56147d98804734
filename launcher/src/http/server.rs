//! The listener and its connections, on a thread of their own.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::X_CONTENT_TYPE_OPTIONS;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, watch};

use super::{Access, ApiError};

/// It leaves the ranks descriptors to be replaced with, under the usual limit of 1,024.
const MAX_CONNECTIONS: u32 = 768;
/// How long a connection may be idle, or leave what we send unread. Proxies idle for a minute.
const PATIENCE: Duration = Duration::from_secs(75);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}; --listen takes an address such as 127.0.0.1:8000")]
pub struct BindError {
    address: String,
    cause: io::Error,
}

pub struct Server {
    listener: tokio::net::TcpListener,
    address: SocketAddr,
    access: Access,
    runtime: Runtime,
}

/// Dropping it stops the server from accepting, and lets answers under way finish.
pub struct Running {
    open: watch::Sender<()>,
    ended: mpsc::Receiver<()>,
}

impl Server {
    /// A port alone is on loopback.
    pub fn bind(address: &str, access: &Access) -> Result<Self, BindError> {
        let bind = || {
            let listener = match address.parse::<u16>() {
                Ok(port) => TcpListener::bind(("127.0.0.1", port)),
                Err(_) => TcpListener::bind(address),
            }?;
            listener.set_nonblocking(true)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let address = listener.local_addr()?;
            let listener =
                runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
            Ok(Self { listener, address, access: access.clone(), runtime })
        };
        bind().map_err(|cause| BindError { address: address.into(), cause })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Handlers share one thread, so they must not block.
    pub fn spawn(self, router: Router) -> Running {
        let Self { listener, address, access, runtime } = self;
        tracing::info!("listening on http://{address}");
        if !address.ip().is_loopback() && access.api_key.is_none() {
            tracing::warn!("anyone who can reach {address} may use it; consider --api-key");
        }
        let router = router
            .fallback(no_route)
            .method_not_allowed_fallback(wrong_method)
            .layer(middleware::from_fn_with_state(Arc::new(access), guard));
        let ((open, closed), (end, ended)) = (watch::channel(()), mpsc::channel());
        thread::spawn(move || {
            runtime.block_on(accept(listener, router, closed));
            drop(end);
        });
        Running { open, ended }
    }
}

impl Running {
    /// Waits at most `patience` for the answers under way to be sent.
    pub fn close(self, patience: Duration) {
        drop(self.open);
        let _ = self.ended.recv_timeout(patience);
    }
}

async fn accept(
    listener: tokio::net::TcpListener,
    router: Router,
    mut closed: watch::Receiver<()>,
) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    loop {
        let next = async { (places.clone().acquire_owned().await, listener.accept().await) };
        let (place, accepted) = tokio::select! {
            next = next => next,
            _ = closed.changed() => break,
        };
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let conversation = converse(stream, router.clone(), closed.clone());
        tokio::spawn(async move {
            conversation.await;
            drop(place);
        });
    }
    drop(listener);
    let _ = places.acquire_many(MAX_CONNECTIONS).await;
}

async fn converse(stream: TcpStream, router: Router, mut closed: watch::Receiver<()>) {
    let socket = SockRef::from(&stream);
    // Each token leaves at once, and a client that vanishes without a word is noticed.
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_user_timeout(Some(PATIENCE));
    let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PATIENCE / 2));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(PATIENCE)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    tokio::pin!(connection);
    tokio::select! {
        _ = &mut connection => return,
        _ = closed.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let mut response = match access.check(request.uri().path(), request.headers()) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

async fn no_route(uri: Uri) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", format!("there is no {}", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let why = format!("{} does not take {method}", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", why)
}
