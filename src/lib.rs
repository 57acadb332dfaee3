//! Runs each Rust example in the README and under `docs/` as a test.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
