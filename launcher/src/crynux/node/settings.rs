//! The settings that a node gives its worker.

use std::env;
use std::path::{Path, PathBuf};

use tracing::Level;

use crate::crynux::wire::{LOG_BACKUPS, LOG_MAX_BYTES, Role, VariableError, Variables};
use crate::planner::{ModeChoice, TpFallback};

/// Not `Debug`, since it holds the proxy's password.
pub struct Settings {
    pub role: Role,
    pub node_url: String,
    /// Where an inference worker registers.
    pub worker_url: Option<String>,
    pub cache_dir: Option<PathBuf>,
    pub pid_file: PathBuf,
    pub log: Option<LogSettings>,
    /// The proxy's URL.
    pub proxy: Option<String>,
    pub mode: ModeChoice,
    pub tp_fallback: TpFallback,
}

#[derive(Debug, PartialEq, Eq)]
pub struct LogSettings {
    pub dir: PathBuf,
    pub filename: String,
    pub level: Level,
    /// The size at which the file is rotated.
    pub max_bytes: u64,
    pub backups: usize,
}

impl Settings {
    pub fn from_environment() -> Result<Self, VariableError> {
        Self::new(&Variables::environment())
    }

    fn new(variables: &[(String, String)]) -> Result<Self, VariableError> {
        let values = Variables::new(variables)?;
        let node_url = values.text("node_url").ok_or(VariableError::Missing("node_url"))?;
        if !node_url.starts_with("ws://") {
            return Err(VariableError::Invalid("node_url".into(), "a URL that starts with ws://"));
        }
        let role = values.get("worker_role", "inference or download")?;
        // Stock compares these exactly, and takes anything else for the default.
        let is = |name: &str, value: &str| variables.iter().any(|it| it.0 == name && it.1 == value);
        Ok(Self {
            role: role.ok_or(VariableError::Missing("worker_role"))?,
            node_url,
            worker_url: values.text("worker_url"),
            cache_dir: values.text("data_dir__models__huggingface").map(PathBuf::from),
            pid_file: values.text("pid_file").unwrap_or("crynux_worker.pid".into()).into(),
            log: LogSettings::new(&values)?,
            proxy: values.proxy()?,
            mode: match is("GPT_EXECUTOR", "tensor_parallel") {
                true => ModeChoice::Auto,
                false => ModeChoice::DeviceMap,
            },
            tp_fallback: match is("GPT_TP_FALLBACK", "reduce_gpus") {
                true => TpFallback::ReduceGpus,
                false => TpFallback::DeviceMap,
            },
        })
    }

    /// A settings file that the stock worker would obey. No node writes one.
    pub(super) fn ignored_file() -> Option<PathBuf> {
        let path = env::var_os("CRYNUX_WORKER_CONFIG").unwrap_or("config.yml".into());
        Path::new(&path).is_file().then(|| path.into())
    }
}

impl LogSettings {
    fn new(values: &Variables) -> Result<Option<Self>, VariableError> {
        let Some(dir) = values.text("log__dir") else { return Ok(None) };
        let level = match values.text("log__level").map(|name| name.to_uppercase()).as_deref() {
            Some("DEBUG") => Level::DEBUG,
            Some("INFO") | None => Level::INFO,
            Some("WARNING") => Level::WARN,
            Some("ERROR" | "FATAL" | "CRITICAL") => Level::ERROR,
            Some(_) => {
                let names = "DEBUG, INFO, WARNING, ERROR, FATAL or CRITICAL";
                return Err(VariableError::Invalid("log__level".into(), names));
            }
        };
        Ok(Some(Self {
            dir: dir.into(),
            filename: values.text("log__filename").unwrap_or("crynux-worker.log".into()),
            level,
            max_bytes: values.number("log__max_bytes", "a number")?.unwrap_or(LOG_MAX_BYTES),
            backups: values.number("log__backup_count", "a number")?.unwrap_or(LOG_BACKUPS),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Settings, VariableError> {
        let needed = [("CW_Node_URL", "ws://127.0.0.1:1/"), ("cw_worker_role", "download")];
        let all = needed.iter().chain(variables).map(|it| (it.0.to_owned(), it.1.to_owned()));
        Settings::new(&all.collect::<Vec<_>>())
    }

    #[test]
    fn a_part_overrides_its_group() {
        let settings = read(&[
            ("CW_LOG__LEVEL", "WARNING"),
            ("cw_log", r#"{"dir": "logs", "level": "DEBUG", "filename": "w.log", "max_bytes": 9}"#),
            ("cw_data_dir", r#"{"models": {"huggingface": "/hf", "external": "/x"}}"#),
        ])
        .unwrap();
        let log = LogSettings {
            dir: "logs".into(),
            filename: "w.log".into(),
            level: Level::WARN,
            max_bytes: 9,
            backups: 5,
        };
        assert_eq!(settings.log, Some(log));
        assert_eq!(settings.cache_dir, Some("/hf".into()));
    }

    #[test]
    fn a_proxy_becomes_a_url() {
        let proxy = |json| read(&[("cw_proxy", json)]).map(|settings| settings.proxy);
        assert_eq!(proxy(r#"{"host": "", "port": 8080}"#), Ok(None));
        assert_eq!(proxy("null"), Ok(None));
        assert_eq!(proxy(r#"{"host": "p", "password": "x"}"#), Ok(Some("http://p:8080".into())));
        assert_eq!(
            proxy(r#"{"host": "https://p", "port": 3, "username": "u", "password": "x"}"#),
            Ok(Some("https://u:x@p:3".into()))
        );
        assert_eq!(proxy("p:3"), Err(VariableError::Invalid("proxy".into(), "a JSON object")));
    }

    #[test]
    fn only_the_exact_words_choose_an_executor() {
        let choice = |executor, fallback| {
            let it = read(&[("GPT_EXECUTOR", executor), ("GPT_TP_FALLBACK", fallback)]).unwrap();
            (it.mode, it.tp_fallback)
        };
        let chosen = choice("tensor_parallel", "reduce_gpus");
        assert_eq!(chosen, (ModeChoice::Auto, TpFallback::ReduceGpus));
        let misspelt = choice("Tensor_Parallel", "reduce-gpus");
        assert_eq!(misspelt, (ModeChoice::DeviceMap, TpFallback::DeviceMap));
    }
}
