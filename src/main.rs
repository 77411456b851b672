//! The `overlay-run` command.

mod cli;

fn main() -> std::process::ExitCode {
    overlay_run::serve_if_requested();
    cli::main()
}
