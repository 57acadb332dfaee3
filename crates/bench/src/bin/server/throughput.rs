//! Keyed requests over loopback: the server on one thread, hyper's client on another.

use std::time::Instant;

use axum::Router;
use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, Response};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::runtime::{Builder, Handle};

use crate::{PAYMENT, cpu_time, in_memory, keyed, median, micros_each, new_key, payments, table};

const ROUNDS: usize = 31;
const REQUESTS: usize = 3200;

struct Target {
    name: &'static str,
    url: String,
    server: Handle,
    client: Client<HttpConnector, Full<Bytes>>,
    /// What requests carry besides a key, in turn.
    headers: Vec<HeaderMap>,
}

pub(crate) async fn run() {
    let columns = [
        "Connections",
        "Server",
        "Requests/s",
        "Share of bare",
        "Server CPU, µs",
        "Share of bare, by CPU",
    ];
    table("Throughput of first uses", &columns);
    for connections in [1, 64] {
        let plain = vec![HeaderMap::new()];
        let targets = [
            Target::start("bare axum", payments(), plain.clone()),
            Target::start("this layer", payments().layer(in_memory()), plain),
            #[cfg(feature = "peers")]
            {
                let (app, sessions) = crate::peer::start(REQUESTS).await;
                Target::start("axum-idempotent", app, sessions)
            },
        ];
        for target in &targets[1..] {
            target.assert_replays().await;
        }
        // Each round is compared with the bare one beside it, which met the same load.
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let mut round = Vec::new();
            for target in &targets {
                round.push(target.round(connections).await);
            }
            rounds.push(round);
        }
        for (i, target) in targets.iter().enumerate() {
            let of = |figure: &dyn Fn(&[Sample]) -> f64| median(rounds.iter().map(|r| figure(r)));
            println!(
                "| {connections} | {} | {:.0} | {:.0}% | {:.1} | {:.0}% |",
                target.name,
                of(&|round| 1e6 / round[i].wall),
                of(&|round| 100.0 * round[0].wall / round[i].wall),
                of(&|round| round[i].cpu),
                of(&|round| 100.0 * round[0].cpu / round[i].cpu),
            );
        }
    }
}

/// Microseconds for each request.
struct Sample {
    wall: f64,
    cpu: f64,
}

impl Target {
    fn start(name: &'static str, app: Router, headers: Vec<HeaderMap>) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}/payments", listener.local_addr().unwrap());
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let server = runtime.handle().clone();
        std::thread::spawn(move || {
            runtime.block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                axum::serve(listener, app.into_make_service()).await
            })
        });
        let client = Client::builder(TokioExecutor::new()).build_http();
        Self {
            name,
            url,
            server,
            client,
            headers,
        }
    }

    async fn send(&self, key: &str, headers: &HeaderMap) -> HeaderMap {
        let mut request = keyed(&self.url, key, Full::from(PAYMENT));
        request.headers_mut().extend(headers.clone());
        let (head, body) = Response::into_parts(self.client.request(request).await.unwrap());
        assert_eq!(head.status, 201);
        body.collect().await.unwrap();
        head.headers
    }

    /// A layer that is set up wrongly does nothing, and looks fast.
    async fn assert_replays(&self) {
        self.send("check", &self.headers[0]).await;
        let repeat = self.send("check", &self.headers[0]).await;
        assert!(repeat.contains_key("idempotent-replayed"), "{}", self.name);
    }

    async fn round(&self, connections: usize) -> Sample {
        let server_cpu = async || self.server.spawn(async { cpu_time() }).await.unwrap();
        let (cpu, start) = (server_cpu().await, Instant::now());
        join_all((0..connections).map(async |connection| {
            for n in (connection..REQUESTS).step_by(connections) {
                self.send(&new_key(), &self.headers[n % self.headers.len()])
                    .await;
            }
        }))
        .await;
        Sample {
            wall: micros_each(start.elapsed(), REQUESTS),
            cpu: micros_each(server_cpu().await - cpu, REQUESTS),
        }
    }
}
