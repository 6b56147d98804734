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
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::io::Errno;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, watch};

use super::connections::{self, ConnectionActivity, Connections};
use super::{Access, ApiError, access, error, in_flight, request_log};
use crate::util::os;

/// With std's 128, a burst of connections has the kernel drop a probe's first packet.
const BACKLOG: i32 = 4096;
/// How long a connection may be idle, or leave what we send unread. Proxies idle for a minute.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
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
    /// The most connections that may be open at once.
    pub(super) connections: usize,
}

/// Dropping it stops the server from accepting, and lets responses in flight finish.
pub struct Running {
    open: watch::Sender<()>,
    ended: mpsc::Receiver<()>,
}

impl Server {
    pub fn bind(address: &str, access: &Access) -> Result<Self, BindError> {
        let bind = || {
            let addresses = access::resolve(address)?;
            // A name may resolve to other addresses than when the options were checked.
            access.check_listen_addresses(&addresses).map_err(io::Error::other)?;
            let listener = TcpListener::bind(&addresses[..])?;
            SockRef::from(&listener).listen(BACKLOG)?;
            listener.set_nonblocking(true)?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let address = listener.local_addr()?;
            let listener =
                runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
            let connections = connections::limit_for(os::descriptor_limit());
            Ok(Self { listener, address, access: access.clone(), runtime, connections })
        };
        bind().map_err(|cause| BindError { address: address.into(), cause })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The most requests for work that its connections allow at once.
    pub fn work_limit(&self) -> usize {
        in_flight::work_limit(self.connections)
    }

    /// Handlers share one thread, so they must not block.
    pub fn spawn(self, router: Router) -> Running {
        let Self { listener, address, access, runtime, connections: limit } = self;
        tracing::info!("listening on http://{address}");
        if access.is_public_without_key(address) {
            tracing::warn!("with --no-api-key, anyone who can reach {address} may use it");
        }
        if access.is_open_to_any_page() {
            tracing::warn!(
                "with --allow-origin '*' and no key, any web page that you open may use it"
            );
        }
        let cors = access.origins.layer();
        let permits = Arc::new(Semaphore::new(in_flight::work_limit(limit)));
        let router = router
            .fallback(no_route)
            .method_not_allowed_fallback(wrong_method)
            .layer(middleware::from_fn_with_state(permits, in_flight::track))
            .layer(middleware::from_fn_with_state(Arc::new(access), guard))
            .layer(middleware::from_fn(request_log::record))
            .layer(middleware::from_fn(error::reshape_for_anthropic));
        let router = cors.into_iter().fold(router, Router::layer);
        let ((open, closed), (end, ended)) = (watch::channel(()), mpsc::channel());
        thread::spawn(move || {
            runtime.block_on(accept(listener, Connections::new(limit), router, closed));
            drop(end);
        });
        Running { open, ended }
    }
}

impl Running {
    /// Waits at most `timeout` for the responses in flight to be sent.
    pub fn close(self, timeout: Duration) {
        drop(self.open);
        let _ = self.ended.recv_timeout(timeout);
    }
}

async fn accept(
    listener: tokio::net::TcpListener,
    mut connections: Connections,
    router: Router,
    mut closed: watch::Receiver<()>,
) {
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = closed.changed() => break,
        };
        match accepted {
            Ok((stream, _)) => {
                let (router, closed) = (router.clone(), closed.clone());
                connections
                    .spawn(|activity| serve_connection(stream, router, activity, closed))
                    .await;
            }
            // The rest of the process has taken more descriptors than were left for it.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                connections.evict_idle().await;
            }
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
    drop(listener);
    connections.join().await;
}

async fn serve_connection(
    stream: TcpStream,
    router: Router,
    activity: ConnectionActivity,
    mut closed: watch::Receiver<()>,
) {
    let socket = SockRef::from(&stream);
    // Each token leaves at once, and a client that vanishes without closing is noticed.
    let _ = socket.set_tcp_nodelay(true);
    let _ = socket.set_tcp_user_timeout(Some(IDLE_TIMEOUT));
    let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(IDLE_TIMEOUT / 2));
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(activity.clone());
        router.call(request)
    });
    let connection = http1::Builder::new()
        // hyper then copies no chunk of a response, so each is dropped only once it is written.
        .writev(true)
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service);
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
        Err(error) => error.into_response(),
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
