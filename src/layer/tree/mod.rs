//! Reads the real tree beneath the layer, which other programs may change at any time.

pub(super) mod external_edits;
pub(super) mod external_readers;
pub(super) mod hidden_inodes;
pub(super) mod pins;
pub(super) mod source;
