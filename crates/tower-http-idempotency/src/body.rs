//! Reads a body up to a limit, and gives back what was read followed by what was not.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, mem};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use pin_project_lite::pin_project;

use crate::time::within;

/// Empty frames never reach a limit in bytes, so an endless run of them needs its own.
const MAX_EMPTY_FRAMES: usize = 1 << 16;

/// The part of a body that is in memory.
#[derive(Default, PartialEq)]
pub(crate) struct Content {
    pub(crate) data: Bytes,
    /// The chunk that passed the limit. It may be huge, so it is not copied into `data`.
    excess: Bytes,
    pub(crate) trailers: Option<Box<HeaderMap>>,
}

impl Content {
    pub(crate) fn new(data: Bytes, trailers: Option<Box<HeaderMap>>) -> Self {
        Self {
            data,
            excess: Bytes::new(),
            trailers,
        }
    }

    fn len(&self) -> u64 {
        (self.data.len() + self.excess.len()) as u64
    }

    fn next_frame(&mut self) -> Option<Frame<Bytes>> {
        match [&mut self.data, &mut self.excess]
            .into_iter()
            .find(|chunk| !chunk.is_empty())
        {
            Some(chunk) => Some(Frame::data(mem::take(chunk))),
            None => Some(Frame::trailers(*self.trailers.take()?)),
        }
    }
}

/// Why a body was not read to its end.
pub(crate) enum Cut<E> {
    TooLarge,
    TooSlow,
    /// `reserve` refused.
    NoRoom,
    Failed(E),
}

/// Reads `body` to its end, or until it is cut. Nothing that was read is lost.
///
/// `reserve` is asked whether the reader may hold so many bytes in all.
pub(crate) async fn read<B>(
    mut body: Pin<&mut B>,
    limit: usize,
    time: Duration,
    mut reserve: impl FnMut(usize) -> bool,
) -> (Content, Option<Cut<B::Error>>)
where
    B: http_body::Body<Data = Bytes>,
{
    let mut content = Content::default();
    // A lone chunk stays in `content.data`, and is never copied. Several are joined here.
    let mut joined = Vec::new();
    let mut empty_frames = 0;
    let frames = async {
        let size = body.size_hint();
        if size.lower() > limit as u64 {
            return Some(Cut::TooLarge);
        }
        let expected = size.upper().unwrap_or(u64::MAX).min(limit as u64) as usize;
        while !body.is_end_stream() {
            if !reserve(content.data.len()) {
                return Some(Cut::NoRoom);
            }
            let chunk = match body.frame().await?.map(Frame::into_data) {
                Ok(Ok(chunk)) => chunk,
                Ok(Err(frame)) => {
                    content.trailers = frame.into_trailers().ok().map(Box::new);
                    break;
                }
                Err(error) => return Some(Cut::Failed(error)),
            };
            empty_frames += usize::from(chunk.is_empty());
            let held = content.data.len() + joined.len();
            if chunk.len() > limit - held || empty_frames > MAX_EMPTY_FRAMES {
                content.excess = chunk;
                return Some(Cut::TooLarge);
            }
            if held == 0 {
                content.data = chunk;
            } else {
                let needed = held + chunk.len();
                if needed > joined.capacity() {
                    let capacity = needed.saturating_mul(2).min(expected).max(needed);
                    if !reserve(capacity) {
                        content.excess = chunk;
                        return Some(Cut::NoRoom);
                    }
                    joined.reserve_exact(capacity - joined.len());
                    joined.extend_from_slice(&mem::take(&mut content.data));
                }
                joined.extend_from_slice(&chunk);
            }
            // A body that is always ready must not keep the thread from other tasks.
            tokio::task::coop::consume_budget().await;
        }
        None
    };
    let cut = within(time, pin!(frames)).await;
    if !joined.is_empty() {
        content.data = joined.into();
    }
    (content, cut.unwrap_or(Some(Cut::TooSlow)))
}

pin_project! {
    /// The body of the requests that the layer passes on, and of the responses that it returns.
    ///
    /// It yields the same bytes, trailers and error as the body `B` that it stands for.
    pub struct Body<B>
    where
        B: http_body::Body,
    {
        content: Content,
        #[pin]
        rest: Rest<B, B::Error>,
    }
}

pin_project! {
    #[project = RestProj]
    enum Rest<B, E> {
        Untouched { #[pin] body: B },
        // Boxed because it was pinned to be read, and has moved since.
        Started { body: Pin<Box<B>> },
        Ended { error: Option<E>, polled: Option<Arc<AtomicBool>> },
    }
}

impl<B: http_body::Body> Body<B> {
    pub(crate) fn untouched(body: B) -> Self {
        Self {
            content: Content::default(),
            rest: Rest::Untouched { body },
        }
    }

    pub(crate) fn complete(content: Content) -> Self {
        let (error, polled) = (None, None);
        let rest = Rest::Ended { error, polled };
        Self { content, rest }
    }

    /// A complete body that sets `polled` when it is read.
    pub(crate) fn watched(content: Content, polled: Arc<AtomicBool>) -> Self {
        let (error, polled) = (None, Some(polled));
        let rest = Rest::Ended { error, polled };
        Self { content, rest }
    }

    /// Joins what [`read`] returned to the body that it was read from.
    pub(crate) fn resume(content: Content, cut: Cut<B::Error>, body: Pin<Box<B>>) -> Self {
        let rest = match cut {
            Cut::TooLarge | Cut::TooSlow | Cut::NoRoom => Rest::Started { body },
            Cut::Failed(error) => Rest::Ended {
                error: Some(error),
                polled: None,
            },
        };
        Self { content, rest }
    }
}

impl<B: http_body::Body<Data = Bytes>> http_body::Body for Body<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if let Rest::Ended {
            polled: Some(polled),
            ..
        } = &self.rest
        {
            polled.store(true, Ordering::Relaxed);
        }
        let this = self.project();
        if let Some(frame) = this.content.next_frame() {
            return Poll::Ready(Some(Ok(frame)));
        }
        match this.rest.project() {
            RestProj::Untouched { body } => body.poll_frame(cx),
            RestProj::Started { body } => body.as_mut().poll_frame(cx),
            RestProj::Ended { error, .. } => Poll::Ready(error.take().map(Err)),
        }
    }

    fn is_end_stream(&self) -> bool {
        let rest_ended = match &self.rest {
            Rest::Untouched { body } => body.is_end_stream(),
            Rest::Started { body } => body.is_end_stream(),
            Rest::Ended { error, .. } => error.is_none(),
        };
        rest_ended && self.content.len() == 0 && self.content.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = match &self.rest {
            Rest::Untouched { body } => body.size_hint(),
            Rest::Started { body } => body.size_hint(),
            Rest::Ended { error: None, .. } if self.content.trailers.is_none() => {
                SizeHint::with_exact(0)
            }
            // Given an exact size, HTTP/1 stops after the data: trailers would be dropped, and a
            // failed body would look whole.
            Rest::Ended { .. } => SizeHint::new(),
        };
        let held = self.content.len();
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(held));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(held));
        }
        hint
    }
}

impl<B: http_body::Body> fmt::Debug for Body<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
