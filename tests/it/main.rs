//! The integration tests: the real binary, real mounts, real git and real processes, on scratch trees.

mod boundary;
mod concurrency;
mod config;
mod diff;
mod equivalence;
mod filesystem;
mod git_environment;
mod git_guard;
mod git_held_back;
mod git_layouts;
mod git_outside;
mod git_prompts;
mod harness;
mod judging;
mod kept;
mod limits;
mod main_job;
mod outside;
mod player;
mod process;
mod publish;
mod race;
mod summaries;
mod support;
mod terminal;
mod undo;
