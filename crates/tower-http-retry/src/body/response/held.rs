//! A response body in the layer's hands, until it is returned or let go.

use std::{
    mem,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body, Frame};
use tower::BoxError;

use super::{BodyError, Extras, Item, ResponseBody, Stall, Unread};

pub(crate) struct Held<R> {
    read: Vec<u8>,
    /// What came after `read`: the rest of a chunk, trailers, or an error.
    next: Option<Item>,
    source: Unread<R>,
    stall: Stall,
}

impl<R> Held<R> {
    pub(crate) fn new(body: R, stall_timeout: Duration) -> Self {
        Self {
            read: Vec::new(),
            next: None,
            source: Unread::Inline { body },
            stall: Stall::new(stall_timeout),
        }
    }

    /// For a response that is judged by its head alone, and not returned.
    pub(crate) fn unread(body: R) -> Self {
        Self::new(body, Duration::MAX)
    }

    pub(crate) fn from_bytes(bytes: Bytes) -> Self {
        Self {
            read: Vec::new(),
            next: (!bytes.is_empty()).then(|| Ok(Frame::data(bytes))),
            source: Unread::Ended,
            stall: Stall::new(Duration::MAX),
        }
    }

    pub(crate) fn read(&self) -> &[u8] {
        &self.read
    }

    /// Takes the error at which the reading stopped, if it did.
    pub(crate) fn take_error(&mut self) -> Option<BodyError> {
        self.next.take_if(|next| next.is_err())?.err()
    }

    pub(crate) fn into_body(self) -> ResponseBody<R> {
        let read = (!self.read.is_empty()).then(|| Ok(Frame::data(self.read.into())));
        let extras = Extras {
            queued: read.into_iter().chain(self.next).collect(),
            ..Extras::default()
        };
        ResponseBody {
            source: self.source,
            stall: self.stall,
            extras: (!extras.queued.is_empty()).then(|| Box::new(extras)),
            ..ResponseBody::default()
        }
    }
}

impl<R> Held<R>
where
    R: Body,
    R::Error: Into<BoxError>,
{
    /// The length that an unread body states.
    pub(crate) fn exact_len(&self) -> Option<u64> {
        self.source.get()?.size_hint().exact()
    }

    /// Lets go of the connection and of all that is unread. If any was, the body ends in an error.
    pub(crate) fn discard_rest(&mut self) {
        self.read.shrink_to_fit();
        let source = mem::replace(&mut self.source, Unread::Ended);
        if source
            .get()
            .is_some_and(|rest| self.next.is_some() || !rest.is_end_stream())
        {
            self.next = Some(Err(BodyError::discarded()));
        }
    }

    /// Reads until the body ends, fails or passes `limit` bytes, or until what was read `is_enough`.
    pub(crate) fn poll_read(
        &mut self,
        limit: usize,
        mut is_enough: impl FnMut(&[u8]) -> bool,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        self.source = match mem::replace(&mut self.source, Unread::Ended) {
            Unread::Inline { body } if body.is_end_stream() => Unread::Ended,
            Unread::Inline { body } => Unread::Boxed {
                body: Box::pin(body),
            },
            other => other,
        };
        let Unread::Boxed { body } = &mut self.source else {
            return Poll::Ready(());
        };
        loop {
            let next = super::poll_bytes(body.as_mut(), cx);
            let mut data = match ready!(self.stall.watch(next, cx)) {
                Some(Ok(frame)) if frame.is_data() => frame.into_data().unwrap_or_default(),
                end => {
                    self.next = end;
                    self.source = Unread::Ended;
                    return Poll::Ready(());
                }
            };
            let within = data.split_to(data.len().min(limit - self.read.len()));
            self.read.extend_from_slice(&within);
            if !data.is_empty() {
                self.next = Some(Ok(Frame::data(data)));
                return Poll::Ready(());
            }
            if is_enough(&self.read) {
                return Poll::Ready(());
            }
            if within.is_empty() {
                // Empty frames get no nearer the limit, so the caller's timer needs a turn.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
    }
}
