//! One call at a time through the layer: on the paused clock, and in `wire` over real sockets.

mod events;
mod hedging;
mod hooks;
mod keys;
mod limits;
mod mock;
mod outcomes;
mod readiness;
mod repeats;
mod stacks;
mod time;
mod waiting;
mod wire;
