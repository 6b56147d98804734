//! Installs the rank and libtorch, and checks the outcome. In a checkout `scripts/crynux-launch`
//! has done the first by the time that this runs.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::options::print;
use crate::crynux::verify::Libtorch;
use crate::ranks::install::{self, REMEDY};

#[derive(clap::Args)]
pub struct Args {
    /// 2.11.0, the stock worker's 2.12.0, or the folder of a node, a virtual environment or a
    /// torch [default: the one in use, or the archive's, or 2.11.0]
    #[arg(long, value_name = "VERSION|PATH")]
    torch: Option<String>,
}

pub fn main(args: &Args) -> Result<()> {
    let wanted = args.torch.as_deref();
    if install::rank_beside_launcher().is_none() {
        install::install_rank(wanted, || check(wanted).is_ok())?;
    }
    print(&format!("{}\n", check(wanted)?))
}

/// Names the libtorch that the rank loads, if the rank runs and is of this build.
fn check(wanted: Option<&str>) -> Result<String> {
    let program = install::find_rank_program();
    let rank = program.display();
    let libtorch = Libtorch::loaded_by(&program)?;
    let folder =
        libtorch.folder().with_context(|| format!("{rank} cannot find its libtorch; {REMEDY}"))?;
    let folder = folder.canonicalize()?;
    let found = format!("libtorch {} in {}", libtorch.version(), folder.display());
    if let Some(wanted) = wanted {
        let is_version = libtorch.version().split('+').next() == Some(wanted);
        let is_place = std::fs::canonicalize(wanted).is_ok_and(|path| folder.starts_with(path));
        ensure!(
            is_version || is_place,
            "{rank} loads {found}, not {wanted}; take any other torch off LD_LIBRARY_PATH, or in \
             a checkout run scripts/crynux-launch setup --torch VERSION|PATH"
        );
    }

    let answer = crate::util::secrets::withhold_secrets(&mut Command::new(&program))
        .arg("--version")
        .output()?;
    let said = String::from_utf8_lossy(&[answer.stdout, answer.stderr].concat()).into_owned();
    let version = install::version();
    ensure!(
        said.contains(version),
        "this launcher is {version}, but {rank} says {:?}; remove it and {REMEDY}",
        said.trim()
    );
    Ok(found)
}
