//! Headless Chromium, driven over its DevTools protocol.

use std::net::TcpStream;
use std::time::Duration;
use std::{env, fs};

use crynux_tests::{Launch, Running, holds_within};
use serde_json::{Value, json};
use tempfile::TempDir;
use tungstenite::WebSocket;

/// Far above any real wait: it only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(50);
const FLAGS: [&str; 11] = [
    "--headless",
    "--remote-debugging-port=0",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
];

pub struct Browser {
    socket: WebSocket<TcpStream>,
    session: Option<Value>,
    /// Uncaught errors, and whatever the page's security policy has blocked.
    complaints: Vec<Value>,
    _process: Running,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let folders = env::var_os("PATH").unwrap_or_default();
        let names = ["chromium", "chromium-browser", "google-chrome"];
        let mut programs =
            env::split_paths(&folders).flat_map(|it| names.map(|name| it.join(name)));
        let program = programs.find(|program| program.is_file()).expect("Chromium is on PATH");
        let profile = tempfile::tempdir().unwrap();
        // SAFETY: `geteuid` takes nothing and cannot fail.
        let is_root = unsafe { libc::geteuid() } == 0;
        let launch = Launch::of(program).args(FLAGS).args(is_root.then_some("--no-sandbox"));
        let launch = launch.arg(format!("--user-data-dir={}", profile.path().display()));
        let mut process = launch.env("TMPDIR", profile.path()).start();

        let announced = || fs::read_to_string(profile.path().join("DevToolsActivePort"));
        process.wait_until(|_| announced().is_ok_and(|text| text.lines().count() == 2));
        let address = format!("127.0.0.1:{}", announced().unwrap().replace('\n', ""));
        let stream = TcpStream::connect(address.split('/').next().unwrap()).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        let (socket, _) = tungstenite::client(format!("ws://{address}"), stream).unwrap();
        let mut browser = Self {
            socket,
            session: None,
            complaints: vec![],
            _process: process,
            _profile: profile,
        };

        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let tab = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", tab)["sessionId"].take());
        for domain in ["Runtime", "Log", "Page"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url}));
    }

    /// As a person sees it, with white space collapsed. Empty if it is hidden or absent.
    pub fn text(&mut self, selector: &str) -> String {
        let text = self.on(selector, "it?.checkVisibility() ? it.innerText : ''");
        text.as_str().unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn wait_for(&mut self, selector: &str, expected: &str) {
        let held = holds_within(DEADLINE, POLL, || {
            self.text(selector).contains(expected) || !self.complaints.is_empty()
        });
        assert_eq!(self.complaints, [Value::Null; 0]);
        assert!(held, "no {expected:?} in {selector}; the page says: {}", self.text("body"));
    }

    pub fn type_into(&mut self, selector: &str, text: &str) {
        self.on(selector, "it.select(), it.focus()");
        self.call("Input.insertText", json!({"text": text}));
    }

    pub fn click(&mut self, selector: &str) {
        assert_eq!(self.on(selector, "it.click(), true"), true);
    }

    pub fn prefer(&mut self, scheme: &str) {
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        self.call("Emulation.setEmulatedMedia", json!({"features": features}));
    }

    /// Checks a small phone and a tablet, and ends at a desktop's width.
    #[track_caller]
    pub fn assert_fits_every_screen(&mut self) {
        for width in [320, 700, 1280] {
            let screen =
                json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
            self.call("Emulation.setDeviceMetricsOverride", screen);
            let overflowing = "[it, ...it.querySelectorAll('.panel')] \
                .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.innerText)";
            assert_eq!(self.on("html", overflowing), json!([]), "at {width} px");
        }
    }

    /// Nothing of [`super::HOSTILE`] has become an element.
    #[track_caller]
    pub fn assert_no_markup(&mut self) {
        assert_eq!(self.on("main", "it.querySelectorAll('img, b').length"), 0);
    }

    /// Evaluates JavaScript in which `it` is the selector's first element.
    pub fn on(&mut self, selector: &str, script: &str) -> Value {
        let script = format!("((it) => ({script}))(document.querySelector({}))", json!(selector));
        let mut answer =
            self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true}));
        assert!(answer["exceptionDetails"].is_null(), "{script}: {answer}");
        answer["result"]["value"].take()
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        let mut request = json!({"id": 1, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        self.socket.send(request.to_string().into()).unwrap();
        loop {
            let frame = self.socket.read().unwrap();
            let mut message: Value = serde_json::from_slice(&frame.into_data()).unwrap();
            if message["id"] == 1 {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            assert_ne!(message["method"], "Page.javascriptDialogOpening", "{message}");
            if message["method"] == "Runtime.exceptionThrown"
                || message["params"]["entry"]["source"] == "security"
            {
                self.complaints.push(message);
            }
        }
    }
}

impl Drop for Browser {
    /// Lets it end its own children, which hide the variable that would give them away.
    fn drop(&mut self) {
        let _ = self.socket.send(json!({"id": 1, "method": "Browser.close"}).to_string().into());
        while self.socket.read().is_ok() {}
    }
}
