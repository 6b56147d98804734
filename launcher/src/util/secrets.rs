//! The environment variables that hold secrets.

use std::process::Command;

pub const KEY_VARIABLE: &str = "CRYNUX_LAUNCH_API_KEY";
/// The cluster's secret has no option, since any user could read that in the process list.
pub const SECRET_VARIABLE: &str = "CRYNUX_LAUNCH_SECRET";

/// No child needs the secrets, and a child's environment ends up in crash reports and logs.
pub fn withhold_secrets(command: &mut Command) -> &mut Command {
    command.env_remove(SECRET_VARIABLE).env_remove(KEY_VARIABLE)
}
