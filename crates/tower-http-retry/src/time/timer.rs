use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll},
};

use pin_project_lite::pin_project;
use tokio::{task::coop, time::Sleep};

use super::When;

pin_project! {
    /// One timer for whichever limit or wait comes next. It is armed only once something is
    /// pending.
    #[derive(Default)]
    pub(crate) struct Timer {
        #[pin]
        sleep: Option<Sleep>,
    }
}

impl Timer {
    #[inline]
    pub(crate) fn disarm(self: Pin<&mut Self>) {
        self.project().sleep.set(None);
    }

    #[inline(always)]
    pub(crate) fn poll_until(self: Pin<&mut Self>, when: When, cx: &mut Context<'_>) -> Poll<()> {
        let mut slot = self.project().sleep;
        let When::At(at) = when else {
            slot.set(None);
            return Poll::Pending;
        };
        match slot.as_mut().as_pin_mut() {
            Some(sleep) if sleep.deadline() == at => {}
            Some(sleep) => sleep.reset(at),
            None => slot.set(Some(tokio::time::sleep_until(at))),
        }
        // An inner future that uses up the task's budget on every poll must not hide the deadline.
        pin!(coop::unconstrained(slot.as_pin_mut().expect("set above"))).poll(cx)
    }
}

/// The future's output, or `None` if it is still pending at `end`.
pub(crate) async fn timeout_at<F: Future>(end: When, future: F) -> Option<F::Output> {
    let (mut future, mut timer) = (pin!(future), pin!(Timer::default()));
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => timer.as_mut().poll_until(end, cx).map(|()| None),
    })
    .await
}
