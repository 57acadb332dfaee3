//! A POST through a real proxy, to a backend that applies it and dies.

#[expect(dead_code, reason = "only the soak restarts its servers")]
#[path = "../../crates/bench/src/bin/soak/process.rs"]
mod process;
#[path = "../../crates/bench/src/bin/soak/stock.rs"]
mod stock;
#[path = "../../crates/tower-http-idempotency/tests/support/servers.rs"]
mod test_servers;

use std::{fs, path::Path};

use fake_upstream::{FakeUpstream, Script, Step};
use http::Request;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{BoxError, Layer};
use tower_http_retry::{Failure, Report, RetryLayer};

use crate::{process::Process, test_servers::free_port};

const HAPROXY: &str = "
defaults
    mode http
    timeout connect 30s
    timeout client 30s
    timeout server 30s

listen app
    bind 127.0.0.1:@PORT@ proto h2
    server app 127.0.0.1:@BACKEND@ @PROTOCOL@
";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Proxy {
    Varnish,
    Caddy,
    Haproxy { http2_backend: bool },
}

impl Proxy {
    async fn start(self, folder: &Path, port: u16, backend: u16) -> Result<Process, BoxError> {
        match self {
            Self::Varnish => stock::varnish(folder, port, backend).await,
            Self::Caddy => stock::caddy(folder, port, backend).await,
            Self::Haproxy { http2_backend } => {
                let config = HAPROXY
                    .replace("@PORT@", &port.to_string())
                    .replace("@BACKEND@", &backend.to_string())
                    .replace("@PROTOCOL@", if http2_backend { "proto h2" } else { "" });
                fs::write(folder.join("haproxy.cfg"), config)?;
                Process::start("haproxy", &["-q", "-f", "haproxy.cfg"], folder, port).await
            }
        }
    }
}

/// Answers each GET. Applies each POST, and closes the connection.
fn dying_backend() -> FakeUpstream {
    FakeUpstream::start(Script::from_fn(|arrival, _| {
        match arrival.method.as_str() {
            "POST" => Step::status(201).lose_response(),
            _ => Step::ok(),
        }
    }))
}

async fn a_post_runs_once(proxy: Proxy, http2: bool) {
    let backend = dying_backend();
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let started = proxy.start(folder.path(), port, backend.addr().port());
    let _process = started.await.unwrap();
    let client = Client::builder(TokioExecutor::new())
        .http2_only(http2)
        .build_http::<String>();
    let url = |path: &str| format!("http://127.0.0.1:{port}{path}");
    let mut numbers = 0..;

    for body in ["12 EUR", ""] {
        for wants_reuse in [false, true] {
            // A proxy may be slow to put a connection back in its pool, so this can take some tries.
            let mut tries = 0..50;
            loop {
                let case = format!("{proxy:?}, HTTP/2 {http2}, body {body:?}, reuse {wants_reuse}");
                assert!(tries.next().is_some(), "never got there: {case}");
                let path = format!("/{}", numbers.next().unwrap());
                if wants_reuse {
                    let warm = client.get(url(&format!("/warm{path}")).parse().unwrap());
                    warm.await.unwrap().collect().await.unwrap();
                }
                let old_connections: Vec<_> = (backend.ledger().arrivals().iter())
                    .map(|arrival| arrival.connection)
                    .collect();

                let request = Request::post(url(&path)).body(body.to_owned()).unwrap();
                let stack = RetryLayer::new().layer(client.clone());
                let report: Report = match stack.oneshot(request).await {
                    Ok(response) => response.extensions().get().cloned().expect(&case),
                    Err(error) => error.report().clone(),
                };
                assert_eq!(report.attempts(), 1, "{case}");
                assert_eq!(report.failure(), Some(Failure::OutcomeUnknown), "{case}");

                let ledger = backend.ledger();
                let mut effects = ledger.effects();
                effects.retain(|effect| effect.path() == path);
                let was_reused = old_connections.contains(&effects[0].connection);
                // Varnish repeats this one by itself, whatever the client and its headers.
                let by_varnish = proxy == Proxy::Varnish && body.is_empty() && was_reused;
                assert_eq!(effects.len(), 1 + usize::from(by_varnish), "{case}");
                if was_reused == wants_reuse {
                    break;
                }
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs Varnish"]
async fn varnish_answers_503_with_a_wait() {
    for http2 in [false, true] {
        a_post_runs_once(Proxy::Varnish, http2).await;
    }
}

#[tokio::test]
#[ignore = "needs Caddy"]
async fn caddy_would_repeat_a_keyed_post_without_a_body() {
    for http2 in [false, true] {
        a_post_runs_once(Proxy::Caddy, http2).await;
    }
}

#[tokio::test]
#[ignore = "needs HAProxy"]
async fn haproxy_refuses_a_stream_that_it_has_forwarded() {
    for http2_backend in [false, true] {
        a_post_runs_once(Proxy::Haproxy { http2_backend }, true).await;
    }
}
