//! Behaves as the stock worker does towards its node, and misbehaves on command.
//!
//! Its one argument is a folder. It reports the version in that folder's `version`, connects again
//! when that changes, and tells what it does in `journal`. A task's id is its injection. It answers LLM
//! tasks with `crynux-launch run`.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, io};

use serde_json::{Value, json};
use tungstenite::{Error, Message, WebSocket};

struct StandIn {
    folder: PathBuf,
}

fn main() {
    let stand_in = StandIn { folder: env::args_os().nth(1).expect("a folder").into() };
    fs::write(setting("pid_file"), process::id().to_string()).unwrap();
    stand_in.note("started");
    let url = setting("node_url");
    while let Ok(stream) = TcpStream::connect(host_and_path(&url).0) {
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

    fn note(&self, line: &str) {
        let journal = File::options().create(true).append(true).open(self.folder.join("journal"));
        journal.unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    fn serve(&self, socket: &mut WebSocket<TcpStream>) -> Result<(), Error> {
        let (version, role) = (self.version(), setting("worker_role"));
        register(&version)?;
        socket.send(json!({"version": version, "role": role}).to_string().into())?;
        socket.read()?;
        socket.get_ref().set_read_timeout(Some(Duration::from_millis(50)))?;
        while version == self.version() {
            let task = match socket.read() {
                Ok(Message::Text(text)) => {
                    serde_json::from_str::<Value>(&text).unwrap()["task"].take()
                }
                Err(Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => continue,
                _ => break,
            };
            if let Some(result) = self.work(&task) {
                let id = &task["task_id"];
                let reply = json!({"task_name": role, "task_id_commitment": id, "result": result});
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
        self.note(&format!("task {id}"));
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
            Some(folder) if task["task_type"] == 1 => generate(&task["task_args"], folder),
            Some(folder) => fs::write(folder.join("0.png"), "image").map_err(|it| it.to_string()),
            None => Ok(()),
        };
        Some(match outcome {
            Ok(()) => json!({"status": "success"}),
            Err(why) => {
                json!({"status": "error", "traceback": format!("stock: {why}"), "gpu_count": 0})
            }
        })
    }
}

fn generate(args: &Value, output_dir: &Path) -> Result<(), String> {
    let mut task = tempfile::NamedTempFile::new().unwrap();
    task.write_all(args.as_str().unwrap().as_bytes()).unwrap();
    let mut run = Command::new(env::current_exe().unwrap().with_file_name("crynux-launch"));
    run.args(["run", "--device", "cpu", "--threads", "1", "--offline", "--task"]).arg(task.path());
    run.arg("--cache-dir").arg(setting("data_dir__models__huggingface"));
    let run = run.env_remove("CRYNUX_LAUNCH_RANK_PROGRAM").arg("--output-dir").arg(output_dir);
    let output = run.output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}
