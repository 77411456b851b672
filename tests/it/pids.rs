//! The process ids and the lifetimes of a step's processes.
