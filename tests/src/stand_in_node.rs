//! A Crynux node on loopback. It shares no code with the launcher's own idea of the protocol.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use tungstenite::{Message, WebSocket};

use crate::Running;

/// Far above any real wait: it only turns a hang into a failure.
const DEADLINE: Duration = Duration::from_secs(300);

pub struct Node(TcpListener);

/// A connected worker. Dropping it drops the socket.
pub struct Worker {
    pub hello: Value,
    socket: WebSocket<TcpStream>,
}

impl Node {
    pub fn listen() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    pub fn url(&self) -> String {
        format!("ws://{}/manager/v1/worker/", self.0.local_addr().unwrap())
    }

    /// Fails the test if `launch` ends first.
    #[track_caller]
    pub fn accept(&self, launch: &mut Running) -> Worker {
        self.accept_with(launch, json!({"worker_id": 7}))
    }

    #[track_caller]
    pub fn accept_with(&self, launch: &mut Running, welcome: Value) -> Worker {
        let mut accepted = None;
        launch.wait_until(|_| {
            accepted = self.0.accept().ok();
            accepted.is_some()
        });
        let (stream, _) = accepted.unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        let mut worker =
            Worker { hello: Value::Null, socket: tungstenite::accept(stream).unwrap() };
        worker.hello = worker.read().expect("a greeting");
        worker.send(welcome.to_string());
        worker
    }
}

impl Worker {
    /// Text or, from bytes, a binary frame. The node's empty frames go before it.
    pub fn send(&mut self, frame: impl Into<Message>) {
        self.socket.send(Message::text("")).unwrap();
        self.socket.send(frame.into()).unwrap();
    }

    pub fn send_inference(&mut self, id: &str, task_type: u8, args: &str, output_dir: &Path) {
        self.send_task(inference(id, task_type, args, output_dir));
    }

    pub fn send_task(&mut self, task: Value) {
        self.send(json!({"task": task}).to_string());
    }

    pub fn send_download(&mut self, id: &str, task_type: u8, model: &str) {
        self.send_download_of(id, task_type, json!({"id": model, "type": "base", "variant": null}));
    }

    pub fn send_download_of(&mut self, id: &str, task_type: u8, model: Value) {
        let task =
            json!({"task_name": "download", "task_type": task_type, "task_id": id, "model": model});
        self.send_task(task);
    }

    /// Returns once the worker has answered a ping, which must come before any other frame.
    pub fn ping(&mut self) {
        self.socket.send(Message::Ping("there?".into())).unwrap();
        assert_eq!(self.socket.read().unwrap(), Message::Pong("there?".into()));
    }

    /// `None` once the worker has closed the socket.
    pub fn read(&mut self) -> Option<Value> {
        match self.socket.read() {
            Ok(Message::Text(text)) => Some(serde_json::from_str(&text).unwrap()),
            Ok(Message::Close(_)) => None,
            Ok(other) => panic!("the worker sent {other:?}"),
            Err(tungstenite::Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => {
                panic!("the worker is silent")
            }
            Err(_) => None,
        }
    }

    /// The next frame must answer the task `id`.
    #[track_caller]
    pub fn result(&mut self, id: &str) -> Value {
        let mut reply = self.read().expect("a result");
        assert_eq!(reply["task_name"], self.hello["role"]);
        assert_eq!(reply["task_id_commitment"], id);
        reply["result"].take()
    }

    /// [`Self::result`] under release 3.5. An error is its traceback.
    #[track_caller]
    pub fn outcome(&mut self, id: &str) -> Result<(), String> {
        let result = self.result(id);
        if result == json!({"status": "success"}) {
            return Ok(());
        }
        assert_eq!(result["status"], "error");
        Err(result["traceback"].as_str().unwrap().to_owned())
    }
}

/// An inference task as release 3.5 sends it.
pub fn inference(id: &str, task_type: u8, args: &str, output_dir: &Path) -> Value {
    json!({
        "task_name": "inference", "task_type": task_type, "task_id": id, "models": [],
        "task_args": args, "output_dir": output_dir,
    })
}

/// An entry of release 3.8's `model_files` and `execution_model_files`.
pub fn model_file(repository: &str, revision: &str) -> Value {
    json!({
        "source_type": "huggingface", "repository": repository, "revision": revision,
        "format": "", "format_kwargs": {},
    })
}
