//! A batch of POSTs against a real nginx with `limit_req`, on loopback.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    process::{Child, Command},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::try_join_all;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep},
};
use tower::{BoxError, ServiceBuilder};
use tower_http_retry::RetryLayer;

/// The calls in a batch.
pub const CALLS: usize = 1000;
const WORKERS: usize = 50;

/// The settings of `limit_req`.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// Requests a second.
    pub rate: u32,
    /// Requests above that rate that are served at once.
    pub burst: u32,
    /// Whether a refusal says `Retry-After: 1`.
    pub hint: bool,
}

/// What came of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The calls that ended in a success.
    pub succeeded: usize,
    /// The 429s that nginx sent.
    pub refusals: usize,
    /// The time taken, as a multiple of the least that the limit allows.
    pub slowdown: f64,
}

/// Starts nginx, sends it a batch through a default layer, and stops it.
pub async fn batch(limit: Limit) -> Result<Outcome, BoxError> {
    let nginx = Nginx::start(limit).await?;
    let url = format!("http://{}/jobs", nginx.address);
    let refusals = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&refusals);
    let client = ServiceBuilder::new()
        .layer(RetryLayer::new())
        .map_response(move |response: Response<Incoming>| {
            counter.fetch_add(
                (response.status() == StatusCode::TOO_MANY_REQUESTS).into(),
                Relaxed,
            );
            response
        })
        .service(Client::builder(TokioExecutor::new()).build_http());

    let (next, succeeded) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let worker = async || {
        while next.fetch_add(1, Relaxed) < CALLS {
            let request = Request::post(&url).body(Full::new(Bytes::from_static(b"{}")))?;
            let response = client.clone().oneshot(request).await?;
            succeeded.fetch_add(response.status().is_success().into(), Relaxed);
            response.into_body().collect().await?;
        }
        Ok::<_, BoxError>(())
    };
    let start = Instant::now();
    try_join_all((0..WORKERS).map(|_| worker())).await?;
    let ideal = (CALLS as f64 - f64::from(limit.burst) - 1.0) / f64::from(limit.rate);
    Ok(Outcome {
        succeeded: succeeded.load(Relaxed),
        refusals: refusals.load(Relaxed),
        slowdown: start.elapsed().as_secs_f64() / ideal,
    })
}

struct Nginx {
    process: Child,
    address: SocketAddr,
    dir: TempDir,
}

impl Nginx {
    async fn start(limit: Limit) -> Result<Self, BoxError> {
        let dir = tempfile::tempdir()?;
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        fs::write(dir.path().join("nginx.conf"), config(limit, address))?;
        let spawn = |program| {
            Command::new(program)
                .arg("-p")
                .arg(dir.path())
                .args(["-c", "nginx.conf", "-e", "error.log"])
                .spawn()
        };
        // Debian installs it outside an ordinary user's PATH.
        let process = spawn("nginx")
            .or_else(|_| spawn("/usr/sbin/nginx"))
            .map_err(|error| format!("cannot start nginx; is it installed? {error}"))?;
        let mut nginx = Self {
            process,
            address,
            dir,
        };
        let give_up = Instant::now() + Duration::from_secs(30);
        while TcpStream::connect(address).await.is_err() {
            if nginx.process.try_wait()?.is_some() || Instant::now() > give_up {
                let log =
                    fs::read_to_string(nginx.dir.path().join("error.log")).unwrap_or_default();
                return Err(format!("nginx did not come up: {log}").into());
            }
            sleep(Duration::from_millis(20)).await;
        }
        Ok(nginx)
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// `return` runs before `limit_req` does, so the limited location reaches it through `try_files`.
fn config(Limit { rate, burst, hint }: Limit, address: SocketAddr) -> String {
    let burst = if burst > 0 {
        format!("burst={burst} nodelay")
    } else {
        String::new()
    };
    let hint = if hint {
        "add_header Retry-After 1 always;"
    } else {
        ""
    };
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    format!(
        "daemon off; master_process off; pid nginx.pid; error_log error.log crit;
        events {{}}
        http {{
            access_log off; {temp_paths}
            limit_req_zone $binary_remote_addr zone=jobs:1m rate={rate}r/s;
            limit_req_status 429;
            server {{
                listen {address};
                location / {{ limit_req zone=jobs {burst}; {hint} try_files /none @done; }}
                location @done {{ return 201; }}
            }}
        }}"
    )
}
