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
        for domain in ["Runtime", "Log", "Page", "Network", "Performance"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Emulation.setFocusEmulationEnabled", json!({"enabled": true}));
        browser.resize(1280, 800);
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

    /// Waits for a script to give `true`. Unlike [`Self::wait_for`], this need not force a layout.
    #[track_caller]
    pub fn wait_until(&mut self, selector: &str, script: &str) {
        let held = holds_within(DEADLINE, POLL, || {
            self.on(selector, script) == true || !self.complaints.is_empty()
        });
        assert_eq!(self.complaints, [Value::Null; 0]);
        assert!(held, "never {script} of {selector}; the page says: {}", self.text("body"));
    }

    pub fn type_into(&mut self, selector: &str, text: &str) {
        self.on(selector, "it.select(), it.focus()");
        self.call("Input.insertText", json!({"text": text}));
    }

    pub fn click(&mut self, selector: &str) {
        assert_eq!(self.on(selector, "it.click(), true"), true);
    }

    /// Types a message into the chat, and presses Enter.
    pub fn say(&mut self, message: &str) {
        self.type_into("#prompt", message);
        self.press_enter(false);
    }

    pub fn press_enter(&mut self, with_shift: bool) {
        let modifiers = if with_shift { 8 } else { 0 };
        let key = json!({
            "type": "keyDown", "key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13,
            "modifiers": modifiers,
        });
        self.call("Input.dispatchKeyEvent", key);
    }

    /// The middle of an element, as the mouse needs it.
    pub fn point(&mut self, selector: &str) -> Value {
        let middle = "(({x, y, width, height}) => ({x: x + width / 2, y: y + height / 2}))";
        self.on(selector, &format!("{middle}(it.getBoundingClientRect())"))
    }

    /// A real click on whatever is at that point. The second of a double click has a `count` of 2.
    pub fn click_at(&mut self, point: &Value, count: u32) {
        for kind in ["mousePressed", "mouseReleased"] {
            let (x, y) = (&point["x"], &point["y"]);
            let event =
                json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": count});
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    pub fn focused_id(&mut self) -> Value {
        self.on("html", "document.activeElement.id")
    }

    pub fn layout_count(&mut self) -> u64 {
        let metrics = self.call("Performance.getMetrics", json!({}))["metrics"].take();
        let count = metrics.as_array().unwrap().iter().find(|it| it["name"] == "LayoutCount");
        count.unwrap()["value"].as_f64().unwrap() as u64
    }

    pub fn set_offline(&mut self, is_offline: bool) {
        let network = json!({
            "offline": is_offline, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1,
        });
        self.call("Network.emulateNetworkConditions", network);
    }

    pub fn resize(&mut self, width: u32, height: u32) {
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    pub fn prefer(&mut self, scheme: &str) {
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        self.call("Emulation.setEmulatedMedia", json!({"features": features}));
    }

    /// Checks a small phone and a tablet, and ends at a desktop's width.
    #[track_caller]
    pub fn assert_fits_every_screen(&mut self) {
        for width in [320, 700, 1280] {
            self.resize(width, 800);
            let overflowing = "[it, ...it.querySelectorAll('header, .panel, #log')] \
                .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.innerText)";
            for view in ["chat", "status"] {
                self.click(&format!("#views [value={view}]"));
                assert_eq!(self.on("html", overflowing), json!([]), "the {view} at {width} px");
            }
        }
    }

    /// Nothing of [`super::HOSTILE`] has become an element.
    #[track_caller]
    pub fn assert_no_markup(&mut self) {
        assert_eq!(self.on("main", "it.querySelectorAll('img, b').length"), 0);
    }

    /// Evaluates JavaScript in which `it` is the selector's first element, and awaits its result.
    pub fn on(&mut self, selector: &str, script: &str) -> Value {
        let script = format!("((it) => ({script}))(document.querySelector({}))", json!(selector));
        let evaluation = json!({"expression": script, "returnByValue": true, "awaitPromise": true});
        let mut answer = self.call("Runtime.evaluate", evaluation);
        assert!(answer["exceptionDetails"].is_null(), "{script}: {answer}");
        answer["result"]["value"].take()
    }

    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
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
