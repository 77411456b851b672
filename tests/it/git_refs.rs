//! Refs are compared by value, however git stores them.
