//! Running under a hook of the tree's own repository.
