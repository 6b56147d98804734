//! The `cw_` variables that a node gives its worker, read as the stock worker reads them.

use std::env;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// How the stock worker rotates its log, unless `cw_log` says.
pub const LOG_MAX_BYTES: u64 = 50 << 20;
pub const LOG_BACKUPS: usize = 5;

/// These settings may come whole as JSON, or in parts as in `cw_log__dir`.
const GROUPS: [&str; 4] = ["log", "proxy", "data_dir", "data_dir__models"];

/// No message quotes a value, which may be a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum VariableError {
    #[error("cw_{0} is not set; a Crynux node sets it when it starts its worker")]
    Missing(&'static str),
    #[error("cw_{0} must be {1}")]
    Invalid(String, &'static str),
}

/// The values by lower-case name, with every group taken apart.
pub struct Variables(Map<String, Value>);

impl Variables {
    /// All of this process's variables.
    pub fn environment() -> Vec<(String, String)> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    pub fn new(variables: &[(String, String)]) -> Result<Self, VariableError> {
        let ours = variables.iter().filter(|(_, value)| !value.is_empty()).filter_map(|it| {
            Some((it.0.to_lowercase().strip_prefix("cw_")?.to_owned(), it.1.as_str()))
        });
        let mut ours: Vec<_> = ours.collect();
        // A part sorts after its group, and so overrides it.
        ours.sort();
        let mut values = Self(Map::new());
        for (name, value) in ours {
            if GROUPS.contains(&name.as_str()) {
                let group = serde_json::from_str::<Option<Map<_, _>>>(value);
                let group =
                    group.map_err(|_| VariableError::Invalid(name.clone(), "a JSON object"))?;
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

    /// An empty value is an absent one.
    pub fn get<T: DeserializeOwned>(
        &self,
        name: &str,
        expected: &'static str,
    ) -> Result<Option<T>, VariableError> {
        let value = self.0.get(name).filter(|value| *value != "").map(T::deserialize);
        value.transpose().map_err(|_| VariableError::Invalid(name.into(), expected))
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name, "text").unwrap_or_default()
    }

    pub fn number<T: std::str::FromStr>(
        &self,
        name: &str,
        expected: &'static str,
    ) -> Result<Option<T>, VariableError> {
        let number = self.text(name).map(|text| text.parse()).transpose();
        number.map_err(|_| VariableError::Invalid(name.into(), expected))
    }

    /// The proxy's URL. A node's default settings have a proxy with an empty host, which is none.
    pub fn proxy(&self) -> Result<Option<String>, VariableError> {
        let Some(host) = self.text("proxy__host") else { return Ok(None) };
        let (scheme, host) = host.split_once("://").unwrap_or(("http", &host));
        let port: u16 = self.number("proxy__port", "a port number")?.unwrap_or(8080);
        let user = match (self.text("proxy__username"), self.text("proxy__password")) {
            (Some(name), Some(password)) => format!("{name}:{password}@"),
            (Some(name), None) => format!("{name}@"),
            (None, _) => String::new(),
        };
        Ok(Some(format!("{scheme}://{user}{host}:{port}")))
    }
}
