//! Registration with the relay. It only feeds a counter, so no task waits for it.

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy, ProxyProtocol};

const TIMEOUT: Duration = Duration::from_secs(10);

enum Request {
    Join {
        version: String,
    },
    /// The sender is dropped once it is done.
    Leave(mpsc::Sender<()>),
}

#[derive(Clone)]
pub struct Relay(mpsc::Sender<Request>);

impl Relay {
    pub fn start(worker_url: &str, proxy: Option<&str>) -> Self {
        let (requests, received) = mpsc::channel();
        let (worker_url, proxy) = (worker_url.to_owned(), proxy.map(str::to_owned));
        thread::spawn(move || match agent(proxy.as_deref()) {
            Ok(agent) => handle_requests(&agent, &worker_url, received),
            Err(error) => tracing::warn!("cannot register with the relay: {error}"),
        });
        Self(requests)
    }

    pub fn join(&self, version: &str) {
        let _ = self.0.send(Request::Join { version: version.into() });
    }

    /// Undoes a `join` that succeeded, and waits at most `timeout` for that.
    pub fn leave(&self, timeout: Duration) {
        let (pending, done) = mpsc::channel();
        let _ = self.0.send(Request::Leave(pending));
        let _ = done.recv_timeout(timeout);
    }
}

fn agent(proxy: Option<&str>) -> Result<Agent, ureq::Error> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let proxy = proxy.map(Proxy::new).transpose()?.or_else(Proxy::try_from_env);
    let speaks_http =
        |it: &Proxy| matches!(it.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
    if !proxy.as_ref().is_none_or(speaks_http) {
        return Err(io::Error::other("SOCKS proxies are not supported").into());
    }
    let config = Agent::config_builder().tls_config(tls.build()).proxy(proxy);
    Ok(config.timeout_global(Some(TIMEOUT)).build().new_agent())
}

fn handle_requests(agent: &Agent, worker_url: &str, requests: mpsc::Receiver<Request>) {
    let mut joined = None;
    for request in requests {
        match request {
            Request::Join { version } => {
                let url = format!("{worker_url}/{version}");
                match agent.post(&url).send_empty() {
                    Ok(response) => joined = (response.status() == 200).then_some(url),
                    Err(error) => tracing::warn!("cannot register with the relay: {error}"),
                }
            }
            Request::Leave(pending) => {
                if let Some(Err(error)) = joined.take().map(|url| agent.delete(url).call()) {
                    tracing::warn!("cannot sign off from the relay: {error}");
                }
                drop(pending);
            }
        }
    }
}
