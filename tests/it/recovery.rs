//! Recovery and undo when the stored state is damaged or gone.
