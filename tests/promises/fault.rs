//! The ways in which the model upstream fails.

use std::{io, time::Duration};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};
use tower::BoxError;

/// Where a redirect leads.
pub(crate) const LATER_HOP: &str = "/later";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Status(u16),
    Hinted(u16),
    ShouldRetry(u16, bool),
    /// A status with this header for a hint, if any, and perhaps with `x-should-retry: true`.
    Misleading(u16, Option<&'static str>, bool),
    OutOfQuota,
    Error(io::ErrorKind),
    RefusedStream,
    Redirect,
    /// A success after three minutes.
    Slow,
    Stall,
}

type Draw = fn(&mut StdRng) -> Fault;

/// How to draw a fault, and whether it can come after an effect.
pub(crate) type Kind = (Draw, bool);

pub(crate) const REDIRECT: Kind = (|_| Fault::Redirect, true);

pub(crate) const KINDS: [Kind; 18] = [
    (|_| Fault::Error(io::ErrorKind::ConnectionRefused), false),
    (|_| Fault::Status(400), false),
    (|_| Fault::Status(429), false),
    (|_| Fault::Status(529), false),
    (|_| Fault::Hinted(409), false),
    (|_| Fault::Hinted(429), false),
    (|_| Fault::OutOfQuota, false),
    (|_| Fault::ShouldRetry(429, false), true),
    (|_| Fault::Status(408), true),
    (|_| Fault::Status(500), true),
    (|_| Fault::Hinted(503), true),
    (Fault::any_5xx, true),
    (|_| Fault::RefusedStream, true),
    (|_| Fault::Error(io::ErrorKind::ConnectionReset), true),
    (|_| Fault::Error(io::ErrorKind::TimedOut), true),
    (|_| Fault::Error(io::ErrorKind::Other), true),
    (|_| Fault::Slow, true),
    (|_| Fault::Stall, true),
];

impl Fault {
    /// Any but 529, which is a rejection. Half are among the first six, which servers really send.
    fn any_5xx(rng: &mut StdRng) -> Self {
        let last = *[505, 599].choose(rng).unwrap();
        match rng.random_range(500..=last) {
            529 => Self::any_5xx(rng),
            status => Self::misleading(status, rng),
        }
    }

    fn misleading(status: u16, rng: &mut StdRng) -> Self {
        let names = ["retry-after", "retry-after-ms", "x-amz-retry-after"];
        let hint = rng.random_bool(0.7).then(|| *names.choose(rng).unwrap());
        Self::Misleading(status, hint, rng.random())
    }

    /// The answer at the end of a redirect. It may be true, but it is not about the first request.
    pub(crate) fn of_later_hop(rng: &mut StdRng) -> Self {
        match rng.random_range(0..4) {
            0 => Self::Error(io::ErrorKind::ConnectionRefused),
            1 => Self::misleading(*[200, 421, 429, 529].choose(rng).unwrap(), rng),
            _ => Self::misleading(rng.random_range(400..600), rng),
        }
    }

    /// Whether the answer is a failure that states a wait.
    pub(crate) fn has_hint(self) -> bool {
        matches!(self, Self::Hinted(_) | Self::Misleading(400.., Some(_), _))
    }

    pub(crate) async fn answer(self, hint: Duration) -> Result<Response<Full<Bytes>>, BoxError> {
        let (response, mut body) = (Response::builder(), "");
        let seconds = hint.as_secs_f64().to_string();
        let response = match self {
            Self::Status(status) => response.status(status),
            Self::Hinted(status) => response.status(status).header("retry-after", seconds),
            Self::ShouldRetry(status, word) => response
                .status(status)
                .header("x-should-retry", word.to_string()),
            Self::Misleading(status, name, invites) => {
                let response = match name {
                    Some("retry-after") => response.header("retry-after", seconds),
                    Some(name) => response.header(name, hint.as_millis().to_string()),
                    None => response,
                };
                match invites {
                    true => response.status(status).header("x-should-retry", "true"),
                    false => response.status(status),
                }
            }
            Self::OutOfQuota => {
                body = r#"{"error":{"type":"insufficient_quota"}}"#;
                response.status(429)
            }
            Self::Redirect => response.status(303).header("location", LATER_HOP),
            Self::Slow => response,
            Self::Error(kind) => return Err(io::Error::from(kind).into()),
            Self::RefusedStream => return Err(refused_stream().await.into()),
            Self::Stall => return Err(io::Error::from(io::ErrorKind::TimedOut).into()),
        };
        Ok(response.body(body.into())?)
    }
}

/// A peer's `REFUSED_STREAM`. h2 makes one only on a connection, so this opens one in memory.
async fn refused_stream() -> h2::Error {
    let (near, far) = tokio::io::duplex(4096);
    let server = async {
        let mut connection = h2::server::handshake(far).await.unwrap();
        while let Some(Ok((_, mut respond))) = connection.accept().await {
            respond.send_reset(h2::Reason::REFUSED_STREAM);
        }
    };
    let (mut client, connection) = h2::client::handshake(near).await.unwrap();
    let request = Request::get("http://api.test/").body(()).unwrap();
    let (response, _) = client.send_request(request, true).unwrap();
    tokio::select! {
        biased;
        response = response => response.unwrap_err(),
        _ = async { tokio::join!(server, connection) } => unreachable!("the stream is open"),
    }
}
