//! Repositories and their settings are found as git finds them.
