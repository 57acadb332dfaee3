//! Waits for an attempt's response head.

use std::{
    future::poll_fn,
    ops::DerefMut,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use http::Response;
use tokio::time::Instant;
use tower::BoxError;

use super::{Call, Inner, InnerBody, connect::ConnectLimit, send::Sent};
use crate::{body::ReplayBody, time::Timer};

/// How an attempt ended.
pub(super) enum Answer<T> {
    Response(Response<T>),
    Error(BoxError),
    /// A response came, and its body failed while the layer was reading it.
    BodyError(BoxError),
    TimedOut,
}

impl<T> Answer<T> {
    pub(super) fn map<U>(self, change: impl FnOnce(T) -> U) -> Answer<U> {
        match self {
            Self::Response(response) => Answer::Response(response.map(change)),
            Self::Error(error) => Answer::Error(error),
            Self::BodyError(error) => Answer::BodyError(error),
            Self::TimedOut => Answer::TimedOut,
        }
    }
}

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    /// An owned future is dropped the moment that it ends, and with it any permit that it holds.
    pub(super) async fn receive(
        &mut self,
        mut future: Pin<impl DerefMut<Target = S::Future>>,
        sent: &mut Sent,
    ) -> Answer<R> {
        let mut timer = pin!(Timer::default());
        poll_fn(|cx| self.poll_answer(future.as_mut(), sent, timer.as_mut(), cx)).await
    }

    /// Says whether the first attempt may be polled. Most inner futures send nothing until then. So
    /// one that has waited past the deadline must not be, and any other limit starts again.
    #[inline]
    pub(super) fn on_first_poll(&mut self, sent: &mut Sent) -> bool {
        let now = Instant::now();
        if !sent.end.has_passed(now) {
            return true;
        }
        if self.state.limits.end_of_queueing().has_passed(now) {
            return false;
        }
        self.state.on_late_start(now);
        (sent.at, sent.end) = (now, self.end_of_attempt(self.state.end(), now));
        true
    }

    #[inline(always)]
    pub(super) fn poll_answer(
        &mut self,
        future: Pin<&mut S::Future>,
        sent: &mut Sent,
        mut timer: Pin<&mut Timer>,
        cx: &mut Context<'_>,
    ) -> Poll<Answer<R>> {
        let has_timeout = self.scope.settings().attempt_timeout.is_some();
        let _limit = has_timeout.then(|| ConnectLimit::new(sent.end));
        match future.poll(cx) {
            Poll::Ready(Ok(response)) => Poll::Ready(Answer::Response(response)),
            Poll::Ready(Err(error)) => Poll::Ready(Answer::Error(error.into())),
            Poll::Pending => loop {
                ready!(timer.as_mut().poll_until(sent.end, cx));
                if !self.extend_for_upload(sent) {
                    sent.markers.before_drop();
                    return Poll::Ready(Answer::TimedOut);
                }
            },
        }
    }

    /// Gives an attempt more time if its upload has moved on, and says whether it got any.
    pub(super) fn extend_for_upload(&mut self, sent: &mut Sent) -> bool {
        self.state.on_upload_progress(self.upload.progress());
        let end = self.end_of_attempt(self.state.end(), sent.at);
        std::mem::replace(&mut sent.end, end) < end
    }
}
