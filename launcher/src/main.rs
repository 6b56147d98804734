use crynux_launch::ranks::install::Build;
use crynux_sources::{build_id, rank_sources};

fn main() -> std::process::ExitCode {
    Build { id: build_id!(), rank_sources: rank_sources!() }.register();
    crynux_launch::cli::main()
}
