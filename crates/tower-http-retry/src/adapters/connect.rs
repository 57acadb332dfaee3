//! Times connects in hyper-util's client.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{Extensions, Uri};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::{Layer, Service};

/// Wraps a hyper-util connector, so that reports and events say how long each connect took.
///
/// Put it around the TLS connector to count the handshake too.
///
/// ```
/// use hyper_util::{client::legacy::{Client, connect::HttpConnector}, rt::TokioExecutor};
/// use tower::Layer;
/// use tower_http_retry::ConnectTimerLayer;
///
/// let connector = ConnectTimerLayer::new().layer(HttpConnector::new());
/// let client: Client<_, String> = Client::builder(TokioExecutor::new()).build(connector);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectTimerLayer(());

impl ConnectTimerLayer {
    /// The layer. It has no settings.
    pub fn new() -> Self {
        Self(())
    }
}

impl<C> Layer<C> for ConnectTimerLayer {
    type Service = ConnectTimer<C>;

    fn layer(&self, connector: C) -> ConnectTimer<C> {
        ConnectTimer(connector)
    }
}

/// The connector that [`ConnectTimerLayer`] makes.
#[derive(Clone, Debug)]
pub struct ConnectTimer<C>(C);

impl<C: Service<Uri>> Service<Uri> for ConnectTimer<C> {
    type Response = TimedConnection<C::Response>;
    type Error = C::Error;
    type Future = ConnectFuture<C::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), C::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, uri: Uri) -> ConnectFuture<C::Future> {
        ConnectFuture {
            started: Instant::now(),
            inner: self.0.call(uri),
        }
    }
}

pin_project! {
    /// The future of [`ConnectTimer`].
    #[derive(Debug)]
    pub struct ConnectFuture<F> {
        #[pin]
        inner: F,
        started: Instant,
    }
}

impl<F: Future<Output = Result<T, E>>, T, E> Future for ConnectFuture<F> {
    type Output = Result<TimedConnection<T>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let io = ready!(this.inner.poll(cx))?;
        let timing = Timing {
            started: *this.started,
            finished: Instant::now(),
        };
        Poll::Ready(Ok(TimedConnection { io, timing }))
    }
}

#[derive(Clone, Copy, Debug)]
struct Timing {
    started: Instant,
    finished: Instant,
}

/// How long an attempt waited for its connection: zero for one from the pool.
///
/// hyper-util copies a connection's timing into every response that it carries.
pub(crate) fn connect_time(response: &Extensions, sent: Instant) -> Option<Duration> {
    let timing = response.get::<Timing>()?;
    Some(
        timing
            .finished
            .saturating_duration_since(timing.started.max(sent)),
    )
}

/// A connection that remembers how long it took to open.
#[derive(Debug)]
pub struct TimedConnection<T> {
    io: T,
    timing: Timing,
}

impl<T: Connection> Connection for TimedConnection<T> {
    fn connected(&self) -> Connected {
        self.io.connected().extra(self.timing)
    }
}

impl<T: Read + Unpin> Read for TimedConnection<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl<T: Write + Unpin> Write for TimedConnection<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
