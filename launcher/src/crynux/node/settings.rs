//! The variables that a node gives its worker, read as the stock worker reads them.

use std::env;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tracing::Level;

use crate::crynux::wire::frames::Role;
use crate::planner::{ModeChoice, TpFallback};

/// These settings may come whole as JSON, or in parts as in `cw_log__dir`.
const GROUPS: [&str; 3] = ["log", "proxy", "data_dir"];

/// No message quotes a value, which may be a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    #[error("cw_{0} is not set; a Crynux node sets it when it starts its worker")]
    Missing(&'static str),
    #[error("cw_{0} must be {1}")]
    Invalid(String, &'static str),
}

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
}

impl Settings {
    pub fn from_environment() -> Result<Self, SettingsError> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self::new(
            &env::vars_os().map(|(name, value)| (text(name), text(value))).collect::<Vec<_>>(),
        )
    }

    fn new(variables: &[(String, String)]) -> Result<Self, SettingsError> {
        let values = Variables::new(variables)?;
        let node_url = values.text("node_url")?.ok_or(SettingsError::Missing("node_url"))?;
        if !node_url.starts_with("ws://") {
            return Err(SettingsError::Invalid("node_url".into(), "a URL that starts with ws://"));
        }
        let role = values.get("worker_role", "inference or download")?;
        // Stock compares these exactly, and takes anything else for the default.
        let is = |name: &str, value: &str| variables.iter().any(|it| it.0 == name && it.1 == value);
        Ok(Self {
            role: role.ok_or(SettingsError::Missing("worker_role"))?,
            node_url,
            worker_url: values.text("worker_url")?,
            cache_dir: values.text("data_dir__models__huggingface")?.map(PathBuf::from),
            pid_file: values.text("pid_file")?.unwrap_or("crynux_worker.pid".into()).into(),
            log: values.log()?,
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

/// The values by lower-case name, with every group taken apart.
struct Variables(Map<String, Value>);

impl Variables {
    fn new(variables: &[(String, String)]) -> Result<Self, SettingsError> {
        let ours = variables.iter().filter(|(_, value)| !value.is_empty()).filter_map(|it| {
            Some((it.0.to_lowercase().strip_prefix("cw_")?.to_owned(), it.1.as_str()))
        });
        let mut ours: Vec<_> = ours.collect();
        // A part sorts after its group, and so overrides it.
        ours.sort();
        let mut values = Self(Map::new());
        for (name, value) in ours {
            if GROUPS.contains(&name.as_str()) || name == "data_dir__models" {
                let group = serde_json::from_str::<Option<Map<_, _>>>(value);
                let group =
                    group.map_err(|_| SettingsError::Invalid(name.clone(), "a JSON object"))?;
                values.insert(name, group.into());
            } else {
                values.insert(name, value.into());
            }
        }
        Ok(values)
    }

    fn insert(&mut self, name: String, value: Value) {
        match value {
            Value::Null => {}
            Value::Object(parts) => {
                parts.into_iter().for_each(|(part, it)| self.insert(format!("{name}__{part}"), it));
            }
            Value::String(_) => drop(self.0.insert(name, value)),
            other => drop(self.0.insert(name, other.to_string().into())),
        }
    }

    fn get<T: DeserializeOwned>(
        &self,
        name: &str,
        expected: &'static str,
    ) -> Result<Option<T>, SettingsError> {
        let value = self.0.get(name).filter(|value| *value != "").map(T::deserialize);
        value.transpose().map_err(|_| SettingsError::Invalid(name.into(), expected))
    }

    fn text(&self, name: &str) -> Result<Option<String>, SettingsError> {
        self.get(name, "text")
    }

    fn log(&self) -> Result<Option<LogSettings>, SettingsError> {
        let Some(dir) = self.text("log__dir")? else { return Ok(None) };
        let level = match self.text("log__level")?.map(|name| name.to_uppercase()).as_deref() {
            Some("DEBUG") => Level::DEBUG,
            Some("INFO") | None => Level::INFO,
            Some("WARNING") => Level::WARN,
            Some("ERROR" | "FATAL" | "CRITICAL") => Level::ERROR,
            Some(_) => {
                let names = "DEBUG, INFO, WARNING, ERROR, FATAL or CRITICAL";
                return Err(SettingsError::Invalid("log__level".into(), names));
            }
        };
        let filename = self.text("log__filename")?.unwrap_or("crynux-worker.log".into());
        Ok(Some(LogSettings { dir: dir.into(), filename, level }))
    }

    fn proxy(&self) -> Result<Option<String>, SettingsError> {
        let Some(host) = self.text("proxy__host")? else { return Ok(None) };
        let (scheme, host) = host.split_once("://").unwrap_or(("http", &host));
        let port = self.text("proxy__port")?.map_or(Ok(8080), |port| port.parse::<u16>());
        let port =
            port.map_err(|_| SettingsError::Invalid("proxy__port".into(), "a port number"))?;
        let user = match (self.text("proxy__username")?, self.text("proxy__password")?) {
            (Some(name), Some(password)) => format!("{name}:{password}@"),
            (Some(name), None) => format!("{name}@"),
            (None, _) => String::new(),
        };
        Ok(Some(format!("{scheme}://{user}{host}:{port}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Settings, SettingsError> {
        let needed = [("CW_Node_URL", "ws://127.0.0.1:1/"), ("cw_worker_role", "download")];
        let all = needed.iter().chain(variables).map(|it| (it.0.to_owned(), it.1.to_owned()));
        Settings::new(&all.collect::<Vec<_>>())
    }

    #[test]
    fn a_part_overrides_its_group() {
        let settings = read(&[
            ("CW_LOG__LEVEL", "WARNING"),
            ("cw_log", r#"{"dir": "logs", "level": "DEBUG", "filename": "w.log"}"#),
            ("cw_data_dir", r#"{"models": {"huggingface": "/hf", "external": "/x"}}"#),
        ])
        .unwrap();
        let log = LogSettings { dir: "logs".into(), filename: "w.log".into(), level: Level::WARN };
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
        assert_eq!(proxy("p:3"), Err(SettingsError::Invalid("proxy".into(), "a JSON object")));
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
