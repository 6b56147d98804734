//! The stock worker's command and environment.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Map, Value};

use crate::crynux::wire::{LOG_BACKUPS, LOG_MAX_BYTES, Role, Variables};

/// The delegate inherits the rest of its environment from us.
#[derive(Clone, Debug, Default)]
pub struct DelegateSettings {
    /// The Hugging Face cache that it uses. `None` leaves that to the environment.
    pub cache_dir: Option<PathBuf>,
    /// Where it logs and keeps its pid file. `None` is a temporary folder.
    pub log_dir: Option<PathBuf>,
    /// Variables to set, or with `None` to remove, such as `GPT_EXECUTOR`.
    pub variables: Vec<(String, Option<OsString>)>,
}

impl DelegateSettings {
    /// `address` is our listener's host, port and path. `folder` gets its logs and its pid file.
    pub(super) fn command(&self, line: &str, role: Role, address: &str, folder: &Path) -> Command {
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(line);
        // It would send even a request for loopback to its proxy, so there it gets an address that
        // fails at once. It logs that and goes on.
        let proxy = Variables::new(&Variables::environment()).and_then(|values| values.proxy());
        let scheme = if matches!(proxy, Ok(Some(_))) { "unregistered" } else { "http" };
        let mut set = |name: &str, value: OsString| {
            for spelling in inherited(name) {
                command.env_remove(spelling);
            }
            command.env(name, value);
        };
        set("cw_worker_role", role.to_string().into());
        set("cw_node_url", format!("ws://{address}/").into());
        set("cw_worker_url", format!("{scheme}://{address}").into());
        set("cw_pid_file", folder.join(format!("crynux-worker-delegate-{role}.pid")).into());
        set("cw_log", log_settings(role, folder).to_string().into());
        // A YAML file would override all of these.
        set("CRYNUX_WORKER_CONFIG", folder.join("absent.yml").into());
        if let Some(cache) = &self.cache_dir {
            set("cw_data_dir__models__huggingface", cache.into());
            if inherited("cw_data_dir__models__external").next().is_none() {
                set("cw_data_dir__models__external", cache.with_file_name("external").into());
            }
        }
        let exempt = env::var("no_proxy").or_else(|_| env::var("NO_PROXY")).unwrap_or_default();
        if exempt.trim() != "*" {
            command.env("no_proxy", format!("{exempt},127.0.0.1").trim_start_matches(','));
        }
        for (name, value) in &self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }
}

/// The node's `cw_log`, with a file of the delegate's own: two processes cannot rotate one.
fn log_settings(role: Role, folder: &Path) -> Value {
    let mut log = Map::from_iter([
        ("level".into(), "INFO".into()),
        ("max_bytes".into(), LOG_MAX_BYTES.into()),
        ("backup_count".into(), LOG_BACKUPS.into()),
    ]);
    let lower_case =
        |name: OsString| Some((name.to_string_lossy().to_lowercase(), env::var(name).ok()?));
    // A part sorts after the whole, and so overrides it.
    for (name, value) in BTreeMap::from_iter(inherited("cw_log").filter_map(lower_case)) {
        match name.strip_prefix("cw_log__") {
            Some(part) => drop(log.insert(part.into(), value.into())),
            None => log.extend(serde_json::from_str::<Map<_, _>>(&value).unwrap_or_default()),
        }
    }
    log.insert("dir".into(), folder.to_string_lossy().into());
    log.insert("filename".into(), format!("crynux-worker-delegate-{role}.log").into());
    log.into()
}

/// Our variables that stock reads as the setting `name`: in any case, or as a part of it.
fn inherited(name: &str) -> impl Iterator<Item = OsString> {
    let name = name.to_lowercase();
    env::vars_os().map(|(spelling, _)| spelling).filter(move |spelling| {
        let spelling = spelling.to_string_lossy().to_lowercase();
        spelling.strip_prefix(&name).is_some_and(|rest| rest.is_empty() || rest.starts_with("__"))
    })
}
