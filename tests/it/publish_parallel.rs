//! `--git-commit` on a branch that has moved on.
