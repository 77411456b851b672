//! What `--git-commit`, `--push` and `diff` publish, and what they leave out.
