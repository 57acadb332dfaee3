#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

// A call flows through these stages, in this order.
mod prepare;

mod attempt;

mod classify;

mod decide;

mod report;

// What the stages stand on.
mod adapters;
mod body;
mod builder;
mod control;
mod hooks;
mod layer;
mod service;
mod settings;
mod shared;
mod time;

#[cfg(feature = "reqwest")]
pub use adapters::ReqwestService;
pub use adapters::{ConnectFuture, ConnectTimer, ConnectTimerLayer, TimedConnection};
pub use attempt::ResponseFuture;
pub use body::{BodyError, BodyFactory, Recorded, Replay, ReplayBody, ResponseBody};
pub use builder::{RetryBuilder, SettingError};
pub use classify::NotSent;
pub use control::Hedge;
pub use decide::{Backoff, Repeatable};
pub use hooks::{Seen, Verified};
pub use layer::RetryLayer;
pub use prepare::{Deadline, IdempotencyKey};
pub use report::{Attempt, Error, ErrorKind, Failure, Outcome, Report, StopReason};
pub use service::Retry;
pub use shared::Counters;
