//! Measurements of the two layers. Not published.
