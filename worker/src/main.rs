fn main() -> std::process::ExitCode {
    crynux_rank::run(crynux_sources::build_id!())
}
