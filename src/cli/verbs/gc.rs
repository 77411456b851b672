//! `gc`: drop old undo records, and what dead runs left.

use std::time::Duration;

use overlay_run::Retention;

use crate::cli::context::Global;
use crate::cli::output::{self, Failure, count};
use crate::cli::values;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Keep at most this many undo records; the newest always stays
    #[arg(long, value_name = "N", default_value_t = Retention::default().count)]
    count: usize,
    /// Keep none older than this
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = humantime::format_duration(Retention::default().age).to_string())]
    age: Duration,
    /// Keep at most this much in all
    #[arg(long, value_parser = values::size, default_value = values::bytes(Retention::default().size))]
    size: u64,
    /// Keep no attempt in the trash for longer than this
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = humantime::format_duration(Retention::default().trash_age).to_string())]
    trash_age: Duration,
    /// Keep at most this much in the trash; the newest attempt stays
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    #[arg(default_value = values::bytes(Retention::default().trash_size))]
    trash_size: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let mut retention = Retention::default();
    (retention.count, retention.age, retention.size) = (args.count, args.age, args.size);
    (retention.trash_age, retention.trash_size) = (args.trash_age, args.trash_size);
    // Garbage goes first, because recovery may need the space.
    let collected = global.find_tree()?.collect_garbage(&retention)?;
    global.open_tree()?;
    if args.json {
        return output::print_json(&collected);
    }
    let (records, layers) = (count(collected.records, "undo record"), count(collected.layers, "dead run"));
    global.tell(&format!("removed {records} ({}) and what {layers} left.", values::bytes(collected.bytes)));
    Ok(0)
}
