//! The attempts that are out: none, one, or two with a hedge.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use pin_project_lite::pin_project;
use tokio::time::Instant;

use crate::control::Ticket;

/// An attempt that has been handed to the inner service.
pub(super) struct Sent {
    pub(super) number: u32,
    pub(super) at: Instant,
    pub(super) ticket: Option<Ticket>,
}

pin_project! {
    /// Each future is dropped the moment that it ends, and with it any permit that it holds.
    pub(super) struct Flights<F> {
        #[pin]
        future: Option<F>,
        sent: Option<Sent>,
        hedge: Option<Box<(Pin<Box<F>>, Sent)>>,
    }
}

impl<F> Flights<F> {
    #[inline]
    pub(super) fn none() -> Self {
        Self {
            future: None,
            sent: None,
            hedge: None,
        }
    }

    #[inline]
    pub(super) fn one(future: F, sent: Sent) -> Self {
        Self {
            future: Some(future),
            sent: Some(sent),
            hedge: None,
        }
    }

    pub(super) fn add_hedge(self: Pin<&mut Self>, future: F, sent: Sent) {
        *self.project().hedge = Some(Box::new((Box::pin(future), sent)));
    }

    /// When the oldest was sent, if any is out.
    #[inline]
    pub(super) fn oldest(&self) -> Option<Instant> {
        let hedge = self.hedge.as_ref().map(|hedge| &hedge.1);
        self.sent.as_ref().or(hedge).map(|sent| sent.at)
    }

    pub(super) fn drop_oldest(self: Pin<&mut Self>) -> Option<Sent> {
        let mut this = self.project();
        this.future.set(None);
        this.sent.take().or_else(|| Some(this.hedge.take()?.1))
    }
}

impl<F: Future> Flights<F> {
    #[inline]
    pub(super) fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<(Sent, F::Output)> {
        let mut this = self.project();
        if let Some(future) = this.future.as_mut().as_pin_mut()
            && let Poll::Ready(output) = future.poll(cx)
            && let Some(sent) = this.sent.take()
        {
            this.future.set(None);
            return Poll::Ready((sent, output));
        }
        if let Some(hedge) = this.hedge
            && let Poll::Ready(output) = hedge.0.as_mut().poll(cx)
            && let Some(hedge) = this.hedge.take()
        {
            return Poll::Ready((hedge.1, output));
        }
        Poll::Pending
    }
}
