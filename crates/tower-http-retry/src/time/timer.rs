use std::{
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
        if slot
            .as_ref()
            .as_pin_ref()
            .is_none_or(|sleep| sleep.deadline() != at)
        {
            slot.set(Some(tokio::time::sleep_until(at)));
        }
        // An inner future that uses up the task's budget on every poll must not hide the deadline.
        pin!(coop::unconstrained(slot.as_pin_mut().expect("set above"))).poll(cx)
    }
}
