//! What a step has read or mapped, when it changes outside.
