//! The `overlay-run` command.

mod cli;

fn main() -> std::process::ExitCode {
    grow_descriptor_table();
    overlay_run::serve_if_requested();
    cli::main()
}

/// The kernel's table starts with room for 64 descriptors. Once there are threads, each growth waits for an RCU grace
/// period, which can take longer than a whole short run.
fn grow_descriptor_table() {
    let _ = [1023, 255].into_iter().find_map(|highest| rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), highest).ok());
}
