//! `scripts/crynux-launch` has done the work by the time that this runs, which checks the outcome.

use anyhow::{Result, ensure};

use super::options::print;
use crate::host::find_rank_program;
use crate::verify::Libtorch;

#[derive(clap::Args)]
pub struct Args {
    /// 2.11.0, the stock worker's 2.12.0, or the folder of a node, a virtual environment or a
    /// torch. The checkout remembers it [default: the last choice, or 2.11.0]
    #[arg(long, value_name = "VERSION|PATH")]
    torch: Option<String>,
}

pub fn main(args: &Args) -> Result<()> {
    let libtorch = Libtorch::loaded_by(&find_rank_program())?;
    let remedy = "in a checkout, run scripts/crynux-launch setup --torch VERSION|PATH";
    let Some(folder) = libtorch.folder() else {
        anyhow::bail!("crynux-rank cannot find its libtorch; {remedy}");
    };
    let found = format!("libtorch {} in {}", libtorch.version(), folder.display());
    if let Some(wanted) = &args.torch {
        let is_version = libtorch.version().split('+').next() == Some(wanted);
        let is_place = std::fs::canonicalize(wanted).is_ok_and(|path| folder.starts_with(path));
        ensure!(
            is_version || is_place,
            "crynux-rank loads {found}, not {wanted}; take any other torch off LD_LIBRARY_PATH, \
             or {remedy}"
        );
    }
    print(&format!("{found}\n"))
}
