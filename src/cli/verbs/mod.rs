//! A file for each verb, with its arguments and the function that carries it out.

pub mod commit;
pub mod completions;
pub mod diff;
pub mod doctor;
pub mod export;
pub mod gc;
pub mod list;
pub mod live;
pub mod log;
pub mod man;
pub mod race;
pub mod recover;
pub mod resolve;
pub mod restore;
pub mod rollback;
pub mod run;
pub mod shell;
pub mod show;
pub mod status;
pub mod undo;
