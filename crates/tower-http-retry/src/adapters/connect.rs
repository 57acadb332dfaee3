//! Times connects in hyper-util's client, and ends those that hang.

use std::{
    fmt, io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::{BoxError, Layer, Service};

use crate::{
    call::{ConnectTiming, time_left_to_connect},
    time::{Timer, When},
};

/// Wraps a hyper-util connector, so that a connect that hangs is retried as unsent, and so that
/// reports and events say how long each connect took.
///
/// A connect fails after 30 s, or just before its attempt would time out. Put the layer around the
/// TLS connector, to cover the handshake too.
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

impl<C: Service<Uri, Error: Into<BoxError>>> Service<Uri> for ConnectTimer<C> {
    type Response = TimedConnection<C::Response>;
    type Error = BoxError;
    type Future = ConnectFuture<C::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, uri: Uri) -> ConnectFuture<C::Future> {
        ConnectFuture {
            started: Instant::now(),
            inner: LimitedConnect::new(self.0.call(uri)),
        }
    }
}

pin_project! {
    /// The future of [`ConnectTimer`].
    pub struct ConnectFuture<F> {
        #[pin]
        inner: LimitedConnect<F>,
        started: Instant,
    }
}

impl<F: Future<Output = Result<T, E>>, T, E: Into<BoxError>> Future for ConnectFuture<F> {
    type Output = Result<TimedConnection<T>, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let io = ready!(this.inner.poll(cx))?;
        let timing = ConnectTiming {
            started: *this.started,
            finished: Instant::now(),
        };
        Poll::Ready(Ok(TimedConnection { io, timing }))
    }
}

impl<F> fmt::Debug for ConnectFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectFuture").finish_non_exhaustive()
    }
}

pin_project! {
    /// A connect that fails when it has taken too long.
    pub(super) struct LimitedConnect<F> {
        #[pin]
        inner: F,
        end: When,
        // Boxed, since hyper-util wants a connector's future to be `Unpin`.
        timer: Pin<Box<Timer>>,
    }
}

impl<F> LimitedConnect<F> {
    pub(super) fn new(inner: F) -> Self {
        Self {
            inner,
            end: When::after(Instant::now(), time_left_to_connect()),
            timer: Box::pin(Timer::default()),
        }
    }
}

impl<F: Future<Output = Result<T, E>>, T, E: Into<BoxError>> Future for LimitedConnect<F> {
    type Output = Result<T, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if let Poll::Ready(result) = this.inner.poll(cx) {
            return Poll::Ready(result.map_err(Into::into));
        }
        ready!(this.timer.as_mut().poll_until(*this.end, cx));
        Poll::Ready(Err(io::Error::from(io::ErrorKind::TimedOut).into()))
    }
}

/// A connection that remembers how long it took to open.
#[derive(Debug)]
pub struct TimedConnection<T> {
    io: T,
    timing: ConnectTiming,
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
