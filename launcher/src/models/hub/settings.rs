//! The hub's command-line options, and the environment variables that huggingface_hub reads.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::builder::BoolishValueParser;

use super::HubError;
use super::revision::Revision;
use crate::util::cache_dir;
use crate::util::text_file;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct HubOptions {
    /// Where downloaded models are kept [default: the Hugging Face cache]
    #[arg(long, env = "CRYNUX_LAUNCH_CACHE_DIR", value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,

    /// Use only folders and the cache (as does HF_HUB_OFFLINE=1)
    #[arg(long, env = "CRYNUX_LAUNCH_OFFLINE", value_parser = BoolishValueParser::new())]
    pub offline: bool,

    /// The model's commit, branch or tag on the hub [default: main]
    // No variable sets it, since one that was meant for one model would reach every other.
    #[arg(long, value_name = "REV", value_parser = checked_revision)]
    pub revision: Option<String>,

    /// The branch or tag that names the commit in `revision`, if that is known.
    #[arg(skip)]
    pub branch: Option<String>,

    /// A proxy that overrides the environment's, as `[http://][USER[:PASSWORD]@]HOST:PORT`.
    #[arg(skip)]
    pub proxy: Option<String>,

    /// Cached files that were hashed before this time are hashed again, even if they seem
    /// unchanged.
    #[arg(skip)]
    pub rehash_before: Option<Instant>,

    /// If more bytes than this have never been hashed, they are hashed in the background, and
    /// fetching fails until that is done.
    #[arg(skip)]
    pub hash_later_above: Option<u64>,
}

fn checked_revision(text: &str) -> Result<String, HubError> {
    text.parse::<Revision>().map(|revision| revision.to_string())
}

impl HubOptions {
    /// Refuses a revision for the models that a user has named, unless they are one hub id.
    pub fn check_revision(&self, models: &[impl AsRef<str>]) -> Result<(), HubError> {
        match (&self.revision, models) {
            (Some(_), [_, _, ..]) => Err(HubError::Setting(
                "--revision is for one --model; for several, give each as the folder that \
                 `crynux-launch download M --revision REV` prints",
            )),
            (Some(_), [model]) if Path::new(model.as_ref()).exists() => {
                Err(HubError::HasNoRevisions { option: "--revision", path: model.as_ref().into() })
            }
            _ => Ok(()),
        }
    }

    /// These options with every file hashed again, which also finds damage that leaves timestamps
    /// unchanged. Downloads use it.
    pub fn rehashing(&self) -> Self {
        Self { rehash_before: Some(Instant::now()), ..self.clone() }
    }

    /// The cache that these options and the environment choose.
    pub fn cache(&self) -> Result<PathBuf, HubError> {
        Ok(HubSettings::from_env(self)?.cache)
    }
}

/// The options resolved against the environment. Not `Debug`, since it holds the token.
#[derive(Clone)]
pub(super) struct HubSettings {
    pub cache: PathBuf,
    pub launcher_cache: Option<PathBuf>,
    pub rehash_before: Option<Instant>,
    pub hash_later_above: Option<u64>,
    pub offline: bool,
    /// Unchecked, since it means nothing for a folder.
    pub revision: Option<String>,
    pub branch: Option<String>,
    /// The hub's URL, without a trailing slash.
    pub endpoint: String,
    pub token: Option<String>,
    is_token_disabled: bool,
    pub proxies: Proxies,
    /// The timeout of each network operation.
    pub timeout: Duration,
    /// Waits between attempts are multiples of this.
    pub backoff_unit: Duration,
}

#[derive(Clone)]
pub(super) struct Proxies {
    http: Option<String>,
    https: Option<String>,
    no_proxy: String,
}

impl HubSettings {
    pub fn from_env(options: &HubOptions) -> Result<HubSettings, HubError> {
        Self::new(options, |name| env::var_os(name))
    }

    /// `variable` looks up an environment variable.
    pub fn new(
        options: &HubOptions,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<HubSettings, HubError> {
        let first = |names: &[&str]| {
            names.iter().find_map(|name| variable(name).filter(|value| !value.is_empty()))
        };
        let text = |names: &[&str]| first(names).map(|it| it.to_string_lossy().trim().to_owned());
        let home = first(&["HOME"]).map(PathBuf::from).or_else(env::home_dir);
        // Compose files and systemd units pass a tilde on unexpanded.
        let expand = |path: PathBuf| match (path.strip_prefix("~"), &home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path,
        };
        let path = |names: &[&str]| first(names).map(PathBuf::from).map(expand);

        let user_cache = path(&["XDG_CACHE_HOME"]).or_else(|| Some(home.as_ref()?.join(".cache")));
        let hf_home = path(&["HF_HOME"]).or_else(|| Some(user_cache?.join("huggingface")));
        let in_hf_home = |name| Some(hf_home.as_ref()?.join(name));
        let cache = (options.cache_dir.clone().map(expand))
            .or_else(|| path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]))
            .or_else(|| in_hf_home("hub"))
            .ok_or(HubError::Setting(
                "this user has no home folder for the model cache; give --cache-dir",
            ))?;
        let token = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| {
            let file = path(&["HF_TOKEN_PATH"]).or_else(|| in_hf_home("token"))?;
            Some(text_file::read(&file, 1 << 16).ok()?.trim().to_owned())
        });
        let is_on = |value: String| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true");
        let is_token_disabled = text(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]).is_some_and(is_on);
        let endpoint = text(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
        let seconds = text(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|value| value.parse().ok());
        let proxy = |names: &[&str]| options.proxy.clone().or_else(|| text(names));

        Ok(HubSettings {
            cache: std::path::absolute(&cache).unwrap_or(cache),
            launcher_cache: cache_dir(),
            rehash_before: options.rehash_before,
            hash_later_above: options.hash_later_above,
            offline: options.offline || text(&["HF_HUB_OFFLINE"]).is_some_and(is_on),
            revision: options.revision.clone(),
            branch: options.branch.clone(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|token| !token.is_empty() && !is_token_disabled),
            is_token_disabled,
            proxies: Proxies {
                http: proxy(&["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]),
                https: proxy(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
                no_proxy: text(&["no_proxy", "NO_PROXY"]).unwrap_or_default().to_lowercase(),
            },
            timeout: Duration::from_secs(seconds.unwrap_or(30).clamp(1, 3600)),
            backoff_unit: Duration::from_secs(1),
        })
    }

    /// Settings for files given by path, which must work for a user who has no cache.
    pub fn for_paths(options: &HubOptions) -> Result<HubSettings, HubError> {
        let options = HubOptions { cache_dir: Some(".".into()), ..options.clone() };
        Self::from_env(&options)
    }

    pub fn revision(&self) -> Result<Revision, HubError> {
        self.revision.as_deref().map_or_else(|| Ok(Revision::main()), str::parse)
    }

    /// The branch or tag that the wanted commit is most likely on.
    pub fn branch(&self) -> Result<Revision, HubError> {
        match self.branch.as_deref().map_or_else(|| self.revision(), str::parse)? {
            Revision::Commit(_) => Ok(Revision::main()),
            named => Ok(named),
        }
    }

    pub fn require_online(&self) -> Result<(), HubError> {
        const OFFLINE: &str =
            "nothing is downloaded while offline; drop --offline and HF_HUB_OFFLINE";
        if self.offline { Err(HubError::Setting(OFFLINE)) } else { Ok(()) }
    }

    pub fn token_advice(&self) -> &'static str {
        match (&self.token, self.is_token_disabled) {
            (Some(_), _) => "check that the token may read it",
            (None, true) => "set HF_TOKEN and unset HF_HUB_DISABLE_IMPLICIT_TOKEN",
            (None, false) => "set HF_TOKEN",
        }
    }
}

impl Proxies {
    /// Chooses a proxy as curl does. ureq's own choice ignores the scheme.
    pub fn for_host(&self, scheme: &str, host: &str) -> Option<&str> {
        let exempts = |entry: &str| {
            let domain = entry.trim().trim_start_matches(['*', '.']);
            entry.trim() == "*" || host == domain || host.ends_with(&format!(".{domain}"))
        };
        let proxy = if scheme == "https" { &self.https } else { &self.http };
        proxy.as_deref().filter(|_| !self.no_proxy.split(',').any(exempts))
    }
}

#[cfg(test)]
impl HubSettings {
    pub fn with(variables: &[(&str, &str)]) -> HubSettings {
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        HubSettings::new(&HubOptions::default(), variable).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_where_hugging_face_keeps_it() {
        let home = tempfile::tempdir().unwrap();
        let mut variables = vec![("HOME", home.path().to_str().unwrap())];
        for (variable, expected) in [
            (("HUGGINGFACE_HUB_CACHE", ""), ".cache/huggingface/hub"),
            (("XDG_CACHE_HOME", "~/xdg"), "xdg/huggingface/hub"),
            (("HF_HOME", "~/hf"), "hf/hub"),
            (("HF_HUB_CACHE", "~/models"), "models"),
        ] {
            variables.push(variable);
            assert_eq!(HubSettings::with(&variables).cache, home.path().join(expected));
        }
    }

    #[test]
    fn the_token_variable_overrides_the_file() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("token"), "saved\r\n").unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        assert_eq!(HubSettings::with(&[home]).token.unwrap(), "saved");
        assert_eq!(HubSettings::with(&[home, ("HF_TOKEN", "given")]).token.unwrap(), "given");
    }

    #[test]
    fn no_token_is_sent_where_implicit_ones_are_disabled() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("token"), "saved").unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        for (value, is_sent) in [("1", false), ("True", false), ("0", true), ("", true)] {
            for given in ["", "given"] {
                let variables =
                    [home, ("HF_TOKEN", given), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", value)];
                assert_eq!(HubSettings::with(&variables).token.is_some(), is_sent, "{variables:?}");
            }
        }
    }

    #[test]
    fn a_proxy_is_chosen_by_scheme_and_host() {
        let HubSettings { proxies, .. } = HubSettings::with(&[
            ("HF_HOME", "/nonexistent"),
            ("ALL_PROXY", "any"),
            ("https_proxy", "secure"),
            ("NO_PROXY", "localhost, .lan"),
        ]);
        assert_eq!(proxies.for_host("https", "plan"), Some("secure"));
        assert_eq!(proxies.for_host("http", "plan"), Some("any"));
        assert_eq!(proxies.for_host("https", "mirror.lan"), None);
    }

    #[test]
    fn a_given_proxy_overrides_the_environment() {
        let options = HubOptions { proxy: Some("given:1".into()), ..HubOptions::default() };
        let variable = |name: &str| matches!(name, "HF_HOME" | "https_proxy").then(|| "/x".into());
        let HubSettings { proxies, .. } = HubSettings::new(&options, variable).unwrap();
        assert_eq!(proxies.for_host("https", "hub"), Some("given:1"));
        assert_eq!(proxies.for_host("http", "hub"), Some("given:1"));
    }
}
