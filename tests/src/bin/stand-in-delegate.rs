//! Behaves as the stock worker does towards its node, and misbehaves on command.
//!
//! Its one argument is a folder, in which it finds these files if they are there:
//!
//! - `version`, which it reports. From 3.8 it has that release's settings, frames and replies. It
//!   connects again when the file changes.
//! - `extra`, a JSON object that it adds to its greeting and to each result.
//! - `run`, a program that replaces `crynux-launch run` on one CPU rank, which answers its LLM tasks.
//! - `unload`, a program that it runs before each connection.
//!
//! It tells what it does in `journal`, and writes each frame that it gets to `frames`. A task's id is
//! its injection.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, io};

use serde_json::{Value, json};
use tungstenite::{Error, Message, WebSocket};

/// What it finds at the head of every repository.
const HEAD: &str = "cccccccccccccccccccccccccccccccccccccccc";

struct StandIn {
    folder: PathBuf,
}

fn main() {
    let stand_in = StandIn { folder: env::args_os().nth(1).expect("a folder").into() };
    let log: Value = serde_json::from_str(&setting("log")).unwrap();
    let rotates = ["max_bytes", "backup_count"].iter().all(|key| log[key].as_u64() > Some(0));
    assert!(rotates || !stand_in.loads_by_commit(), "cw_log must say how to rotate");
    fs::write(setting("pid_file"), process::id().to_string()).unwrap();
    stand_in.append("journal", "started");
    let url = setting("node_url");
    loop {
        let _ = Command::new(stand_in.folder.join("unload")).status();
        let Ok(stream) = TcpStream::connect(host_and_path(&url).0) else { return };
        let Ok((mut socket, _)) = tungstenite::client(&url, stream) else { return };
        let _ = stand_in.serve(&mut socket);
    }
}

fn setting(name: &str) -> String {
    let is_it = |(spelling, _): &(String, String)| spelling.to_lowercase() == format!("cw_{name}");
    let found: Vec<_> = env::vars().filter(is_it).collect();
    let [(_, value)] = &found[..] else { panic!("cw_{name} is set {} times", found.len()) };
    value.clone()
}

fn host_and_path(url: &str) -> (&str, &str) {
    url.split_once("://").and_then(|(_, rest)| rest.split_once('/')).expect("a URL")
}

fn register(version: &str) -> io::Result<()> {
    let url = setting("worker_url");
    let (host, path) = host_and_path(&url);
    let mut relay = TcpStream::connect(host)?;
    relay
        .write_all(format!("POST /{path}/{version} HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes())?;
    relay.read_to_end(&mut Vec::new()).map(drop)
}

impl StandIn {
    fn version(&self) -> String {
        fs::read_to_string(self.folder.join("version")).unwrap_or("3.5.7".into())
    }

    fn loads_by_commit(&self) -> bool {
        self.version().as_str() >= "3.8"
    }

    fn append(&self, name: &str, line: &str) {
        let file = File::options().create(true).append(true).open(self.folder.join(name));
        file.unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    fn with_extra(&self, mut object: Value) -> Value {
        let extra = fs::read(self.folder.join("extra")).unwrap_or("{}".into());
        if let Some(fields) = object.as_object_mut() {
            fields.extend(serde_json::from_slice::<serde_json::Map<_, _>>(&extra).unwrap());
        }
        object
    }

    fn serve(&self, socket: &mut WebSocket<TcpStream>) -> Result<(), Error> {
        let (version, role) = (self.version(), setting("worker_role"));
        register(&version)?;
        socket
            .send(self.with_extra(json!({"version": version, "role": role})).to_string().into())?;
        self.append("frames", socket.read()?.to_text()?);
        socket.get_ref().set_read_timeout(Some(Duration::from_millis(50)))?;
        while version == self.version() {
            let mut frame = match socket.read() {
                Ok(Message::Text(text)) => {
                    self.append("frames", &text);
                    // As stock does, it drops the socket over what it cannot read.
                    serde_json::from_str::<Value>(&text).map_err(io::Error::other)?
                }
                Err(Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => continue,
                _ => break,
            };
            let task = frame["task"].take();
            let (id, name) = (&task["task_id"], &task["task_name"]);
            if task.is_null() {
                socket.send(json!({"echo": frame}).to_string().into())?;
            } else if let Some(result) = self.work(&task) {
                let result = self.with_extra(result);
                let reply = json!({"task_name": name, "task_id_commitment": id, "result": result});
                socket.send(reply.to_string().into())?;
            }
        }
        Ok(())
    }

    fn work(&self, task: &Value) -> Option<Value> {
        let id = task["task_id"].as_str().unwrap();
        let output_dir = task["output_dir"].as_str().map(Path::new);
        let dies =
            id == "die" || id == "die-once" && File::create_new(self.folder.join("died")).is_ok();
        if let Some(folder) = output_dir {
            // As a tensor-parallel rank of the stock worker does, it outlives a dropped socket.
            let mut rank = Command::new("sh");
            rank.args(["-c", "sleep 600 &"]).stdout(Stdio::null()).status().unwrap();
            if dies || id == "hang" {
                fs::write(folder.join("1.json.tmp"), "half").unwrap();
            }
        }
        self.append("journal", &format!("task {id}"));
        match id {
            "hang" => return None,
            "garble" => return Some(json!("nonsense")),
            _ if dies => {
                eprintln!("Task args invalid, says a prompt that it prints as it dies");
                process::exit(9);
            }
            _ => {}
        }
        let outcome = match output_dir {
            Some(folder) if task["task_type"] == 1 => self.generate(task, folder),
            Some(folder) => fs::write(folder.join("0.png"), "image").map_err(|it| it.to_string()),
            None => Ok(()),
        };
        Some(match outcome {
            Ok(()) => self.success(task),
            Err(why) => {
                json!({"status": "error", "traceback": format!("stock: {why}"), "gpu_count": 0})
            }
        })
    }

    fn success(&self, task: &Value) -> Value {
        let mut result = json!({"status": "success"});
        if let Some(files) = task["model_files"].as_array() {
            let mut files = files.clone();
            files
                .iter_mut()
                .filter(|it| it["revision"] == "")
                .for_each(|it| it["revision"] = HEAD.into());
            result["model_files"] = files.into();
        } else if let Some(args) = task["task_args"].as_str().filter(|_| self.loads_by_commit()) {
            result["execution_dtype"] =
                serde_json::from_str::<Value>(args).unwrap()["dtype"].take();
            result["model_cache_hash"] = task["requested_model_cache_hash"].clone();
        }
        result
    }

    fn generate(&self, task: &Value, output_dir: &Path) -> Result<(), String> {
        let mut args = tempfile::NamedTempFile::new().unwrap();
        args.write_all(task["task_args"].as_str().unwrap().as_bytes()).unwrap();
        let mut run = Command::new(self.folder.join("run"));
        if !self.folder.join("run").exists() {
            run = Command::new(env::current_exe().unwrap().with_file_name("crynux-launch"));
            run.args(["run", "--device", "cpu", "--threads", "1"]);
        }
        if self.loads_by_commit() {
            let commit = task["execution_model_files"][0]["revision"].as_str();
            run.args(["--revision", commit.ok_or("Task execution error: no model file")?]);
        }
        run.args(["--offline", "--cache-dir", &setting("data_dir__models__huggingface")]);
        run.arg("--task").arg(args.path()).env_remove("CRYNUX_LAUNCH_RANK_PROGRAM");
        let output = run.arg("--output-dir").arg(output_dir).output().unwrap();
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8_lossy(&output.stderr).into())
        }
    }
}
