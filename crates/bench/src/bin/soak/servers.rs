//! The upstream and the proxies in front of it, and what is done to them.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::{Instant, sleep, sleep_until};
use tower::BoxError;

use crate::{process::Process, stock, test_servers::free_port};

const BETWEEN_DISTURBANCES: Duration = Duration::from_secs(5);
const DOWNTIME: Duration = Duration::from_millis(200);

/// One way to the upstream.
pub(crate) struct Route {
    pub(crate) name: &'static str,
    pub(crate) http2: bool,
    /// Whether uploads must state their length. Varnish 7.1 passes on an aborted upload of unknown
    /// length as a complete one, whatever the client. So does HAProxy 2.6 from HTTP/2 to HTTP/2.
    pub(crate) needs_length: bool,
}

#[rustfmt::skip]
pub(crate) const ROUTES: [Route; 10] = [
    Route { name: "direct, HTTP/1", http2: false, needs_length: false },
    Route { name: "direct, HTTP/2", http2: true, needs_length: false },
    Route { name: "nginx, HTTP/1", http2: false, needs_length: false },
    Route { name: "nginx, HTTP/2", http2: true, needs_length: false },
    Route { name: "HAProxy, HTTP/1", http2: false, needs_length: false },
    Route { name: "HAProxy, HTTP/2", http2: true, needs_length: true },
    Route { name: "Varnish, HTTP/1", http2: false, needs_length: true },
    Route { name: "Varnish, HTTP/2", http2: true, needs_length: true },
    Route { name: "Caddy, HTTP/1", http2: false, needs_length: false },
    Route { name: "Caddy, HTTP/2", http2: true, needs_length: false },
];

pub(crate) struct Servers {
    nginx: Process,
    haproxy: Process,
    /// Varnish and Caddy, which are not reloaded.
    _stock: [Process; 2],
    upstream: Process,
    upstream_port: u16,
    folder: PathBuf,
    /// The port of each of [`ROUTES`].
    pub(crate) ports: [u16; ROUTES.len()],
}

impl Servers {
    pub(crate) async fn start(folder: &Path) -> Result<Self, BoxError> {
        let [direct, nginx1, nginx2, haproxy1, haproxy2, varnish, caddy] =
            [(); 7].map(|()| free_port());
        let configure = |name, template: &str, http1: u16, http2: u16| {
            let text = template
                .replace("@UPSTREAM@", &direct.to_string())
                .replace("@HTTP1@", &http1.to_string())
                .replace("@HTTP2@", &http2.to_string());
            fs::write(folder.join(name), text)
        };
        configure("nginx.conf", include_str!("nginx.conf"), nginx1, nginx2)?;
        configure(
            "haproxy.cfg",
            include_str!("haproxy.cfg"),
            haproxy1,
            haproxy2,
        )?;

        let nginx = ["-e", "stderr", "-p", ".", "-c", "nginx.conf"];
        let haproxy = ["-W", "-q", "-f", "haproxy.cfg"];
        Ok(Self {
            upstream: start_upstream(folder, direct).await?,
            nginx: Process::start("nginx", &nginx, folder, nginx1).await?,
            haproxy: Process::start("haproxy", &haproxy, folder, haproxy1).await?,
            _stock: [
                stock::varnish(folder, varnish, direct).await?,
                stock::caddy(folder, caddy, direct).await?,
            ],
            upstream_port: direct,
            folder: folder.to_owned(),
            ports: [
                direct, direct, nginx1, nginx2, haproxy1, haproxy2, varnish, varnish, caddy, caddy,
            ],
        })
    }

    /// Reloads and restarts the servers in turn for `time`, and says what it did.
    pub(crate) async fn disturb(&mut self, time: Duration) -> Result<String, BoxError> {
        let start = Instant::now();
        // Quarters of the run are compared, so each must hold all four kinds.
        let between = BETWEEN_DISTURBANCES.min(time / 16);
        let moments = (1..).map(|turn| between * turn);
        let mut counts = [0; 4];
        for (moment, kind) in moments.take_while(|at| *at < time).zip((0..4).cycle()) {
            sleep_until(start + moment).await;
            match kind {
                0 => self.nginx.signal("HUP")?,
                1 => self.restart_upstream("KILL").await?,
                2 => self.haproxy.signal("USR2")?,
                _ => self.restart_upstream("TERM").await?,
            }
            counts[kind] += 1;
        }
        let [nginx, crashes, haproxy, stops] = counts;
        Ok(format!(
            "Reloads: {nginx} of nginx, {haproxy} of HAProxy. \
             Restarts of the upstream: {crashes} by SIGKILL, {stops} graceful."
        ))
    }

    async fn restart_upstream(&mut self, signal: &str) -> Result<(), BoxError> {
        self.upstream.stop(signal).await?;
        sleep(DOWNTIME).await;
        self.upstream = start_upstream(&self.folder, self.upstream_port).await?;
        Ok(())
    }
}

async fn start_upstream(folder: &Path, port: u16) -> Result<Process, BoxError> {
    // `current_exe` would name a deleted file if the soak is rebuilt while it runs.
    let program = format!("/proc/{}/exe", std::process::id());
    Process::start(program, &["upstream", &port.to_string()], folder, port).await
}
