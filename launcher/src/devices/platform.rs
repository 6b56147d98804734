//! Detects the platform, which is part of a Crynux node's GPU name.

use std::path::Path;
use std::{env, fs};

use super::Platform;

impl Platform {
    /// The platform that a Crynux node would report from here.
    pub fn detect() -> Platform {
        let in_container = Path::new("/.dockerenv").exists()
            || fs::read_to_string("/proc/self/cgroup").is_ok_and(|text| text.contains("docker"))
            || env::var_os("KUBERNETES_SERVICE_HOST").is_some_and(|host| !host.is_empty());
        if in_container { Platform::Docker } else { Platform::Linux }
    }

    /// The suffix of a node's GPU name.
    pub fn node_suffix(self) -> &'static str {
        match self {
            Platform::Linux => "Linux",
            Platform::Docker => "docker",
            Platform::Windows => "Windows",
        }
    }
}
