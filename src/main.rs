fn main() -> std::process::ExitCode {
    sidefs::cli::main()
}
