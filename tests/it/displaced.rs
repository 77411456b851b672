//! What becomes of the directories and metadata that a commit displaces.
