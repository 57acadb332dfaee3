//! One stream, read by one attempt after another.

use std::{
    any::Any,
    collections::VecDeque,
    fmt, io,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::time::Instant;
use tower::BoxError;

use super::tape::Tape;
use crate::body::data_len;

/// Shared by the call and each attempt's reader, which hyper polls from a task of its own.
pub(super) struct Recording<T: ?Sized> {
    pub(super) tape: Tape,
    /// Only readers of this generation may read.
    generation: u32,
    readers: usize,
    started: bool,
    /// What the stream said of its length before it was read. Each attempt says the same: a length
    /// learned since would change the framing, and on HTTP/1 drop the trailers.
    pub(super) size: SizeHint,
    pub(super) ended: bool,
    /// hyper reports a body's error as a plain reset on HTTP/2, so it is noted here.
    pub(super) failed: bool,
    /// When the upload last moved on.
    pub(super) progress: Option<Instant>,
    reader: Option<Waker>,
    call: Option<Waker>,
    source: T,
}

impl<T: ?Sized> Recording<T> {
    pub(super) fn is_replayable(&self) -> bool {
        !self.failed && !matches!(self.tape, Tape::Lost)
    }

    /// What was recorded, once no reader can add to it.
    pub(super) fn sent(&self) -> Option<Bytes> {
        match &self.tape {
            Tape::Frames(frames) if self.ended || self.readers == 0 => Some(frames.to_bytes()),
            _ => None,
        }
    }

    fn wake_call(&mut self) {
        if let Some(call) = self.call.take() {
            call.wake();
        }
    }
}

fn lock<T: ?Sized>(recording: &Mutex<Recording<T>>) -> MutexGuard<'_, Recording<T>> {
    recording.lock().unwrap_or_else(|poisoned| {
        // The caller's stream panicked.
        let mut recording = PoisonError::into_inner(poisoned);
        recording.failed = true;
        recording
    })
}

/// The call's hold on a recording.
pub(super) struct Stream<B> {
    recording: Arc<Mutex<Recording<dyn Send>>>,
    open: Box<dyn Fn() -> B + Send>,
    can_abort: bool,
}

impl<B: 'static> Stream<B> {
    pub(super) fn new<T>(source: T, wrap: fn(Recorded<T>) -> B) -> Self
    where
        T: Body<Data = Bytes> + Send + Unpin + 'static,
    {
        let recording = Arc::new(Mutex::new(Recording {
            tape: Tape::Lost,
            generation: 0,
            readers: 0,
            started: false,
            size: source.size_hint(),
            ended: source.is_end_stream(),
            failed: false,
            progress: None,
            reader: None,
            call: None,
            source,
        }));
        Self {
            recording: recording.clone(),
            open: Box::new(move || wrap(Recorded::new(recording.clone()))),
            can_abort: error_builder::<T::Error>().is_some(),
        }
    }
}

impl<B> Stream<B> {
    pub(super) fn lock(&self) -> MutexGuard<'_, Recording<dyn Send + 'static>> {
        lock(&self.recording)
    }

    pub(super) fn open(&self) -> B {
        (self.open)()
    }

    /// Takes the stream back from earlier attempts, and says whether it can be sent again.
    pub(super) fn poll_reclaim(&self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut recording = self.lock();
        if !recording.is_replayable() {
            return Poll::Ready(false);
        }
        if self.can_abort {
            recording.generation = recording.generation.wrapping_add(1);
            if let Some(reader) = recording.reader.take() {
                reader.wake();
            }
        } else if !recording.ended && recording.readers > 0 {
            // Such a reader can only end cleanly, which would pass a short body off as whole.
            recording.call = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(true)
    }
}

impl<B> Drop for Stream<B> {
    /// The last attempt's reader may outlive the call, and has no use for the tape.
    fn drop(&mut self) {
        let mut recording = self.lock();
        if matches!(recording.tape, Tape::Frames(_)) {
            recording.tape = Tape::Lost;
        }
    }
}

/// One attempt's reader of a streamed body: what was recorded, and then the rest of the stream.
///
/// See [`Replay::record`](crate::Replay::record).
pub struct Recorded<T> {
    recording: Arc<Mutex<Recording<T>>>,
    generation: u32,
    replay: VecDeque<Frame<Bytes>>,
    /// Whether the stream has more, after `replay`.
    live: bool,
    size: SizeHint,
    yielded: u64,
}

impl<T> Recorded<T> {
    fn new(shared: Arc<Mutex<Recording<T>>>) -> Self {
        let mut recording = lock(&shared);
        recording.readers += 1;
        Self {
            generation: recording.generation,
            replay: recording.tape.rewind(),
            live: !recording.ended,
            size: recording.size,
            yielded: 0,
            recording: shared.clone(),
        }
    }
}

impl<T> Body for Recorded<T>
where
    T: Body<Data = Bytes> + Unpin + 'static,
{
    type Data = Bytes;
    type Error = T::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, T::Error>>> {
        let this = self.get_mut();
        if this.is_end_stream() {
            return Poll::Ready(None);
        }
        let mut recording = lock(&this.recording);
        if recording.generation != this.generation {
            return abort("a later attempt has taken over the request body");
        }
        if let Some(frame) = this.replay.pop_front() {
            this.yielded += data_len(&frame);
            return Poll::Ready(Some(Ok(frame)));
        }
        if recording.failed {
            return abort("the request body has failed");
        }

        let Poll::Ready(next) = Pin::new(&mut recording.source).poll_frame(cx) else {
            recording.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let frame = match next.transpose() {
            Ok(frame) => frame,
            Err(error) => {
                recording.failed = true;
                recording.wake_call();
                return Poll::Ready(Some(Err(error)));
            }
        };

        // hyper does not poll for the `None` after trailers, or once `is_end_stream` is true.
        let is_last =
            frame.as_ref().is_none_or(Frame::is_trailers) || recording.source.is_end_stream();
        recording.failed = !recording.tape.accepts(frame.as_ref(), is_last);
        if recording.failed {
            return abort("the request body has changed since the last attempt");
        }
        // A body that comes in one piece is no upload, and buys the call no time.
        if recording.started || !is_last {
            recording.progress = Some(Instant::now());
        }
        recording.started = true;
        recording.ended = is_last;
        this.live = !is_last;
        this.yielded += frame.as_ref().map_or(0, data_len);
        if is_last || !recording.is_replayable() {
            recording.wake_call();
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        !self.live && self.replay.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        let mut hint = SizeHint::new();
        hint.set_lower(self.size.lower().saturating_sub(self.yielded));
        if let Some(upper) = self.size.upper() {
            hint.set_upper(upper.saturating_sub(self.yielded));
        }
        hint
    }
}

impl<T> Drop for Recorded<T> {
    fn drop(&mut self) {
        let mut recording = lock(&self.recording);
        recording.readers -= 1;
        recording.wake_call();
    }
}

impl<T> fmt::Debug for Recorded<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorded").finish_non_exhaustive()
    }
}

/// Ends a reader in an error. Where none can be built it stalls, since it must never end cleanly.
fn abort<E: 'static>(why: &'static str) -> Poll<Option<Result<Frame<Bytes>, E>>> {
    match error_builder::<E>() {
        Some(build) => Poll::Ready(Some(Err(build(why)))),
        None => Poll::Pending,
    }
}

/// A way to make an `E`, if it is one of the error types that can hold a message.
fn error_builder<E: 'static>() -> Option<fn(&'static str) -> E> {
    type Builder<E> = fn(&'static str) -> E;
    const BUILDERS: &[&dyn Any] = &[
        &(BoxError::from as Builder<BoxError>),
        &(io::Error::other as Builder<io::Error>),
        #[cfg(feature = "axum")]
        &(axum_core::Error::new as Builder<axum_core::Error>),
        #[cfg(feature = "tonic")]
        &(tonic::Status::cancelled as Builder<tonic::Status>),
    ];
    BUILDERS
        .iter()
        .find_map(|builder| builder.downcast_ref().copied())
}
