//! What one core owns. This crate knows no socket and no request code.
