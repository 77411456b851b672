//! No ref, stash or index ever names a missing object, whatever git's housekeeping did outside.
