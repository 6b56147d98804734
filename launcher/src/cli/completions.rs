//! `completions`: prints a shell completion script.

use anyhow::Result;
use clap_complete::Shell;

use super::options::print;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    #[arg(value_enum)]
    shell: Shell,
}

pub fn main(args: &Args, mut command: clap::Command) -> Result<()> {
    // The script goes into memory first, since the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "crynux-launch", &mut script);
    // For bash it spells the hyphen in our name in two ways, and no option would ever complete.
    print(&String::from_utf8(script)?.replace("crynux__subcmd__launch", "crynux__launch"))
}
