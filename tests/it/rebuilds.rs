//! Build tools rebuild what changed, and nothing else.
