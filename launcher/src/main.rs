fn main() -> std::process::ExitCode {
    crynux_launch::cli::main()
}
