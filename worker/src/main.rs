//! The `crynux-rank` program.

fn main() -> std::process::ExitCode {
    crynux_rank::run()
}
