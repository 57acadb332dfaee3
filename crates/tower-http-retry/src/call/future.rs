//! The future of a call.
//!
//! Nearly all calls succeed at their first attempt. So that attempt is polled here, in place, and
//! the loop is allocated only for a call that needs more.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response, request::Parts};
use pin_project_lite::pin_project;
use tokio::time::Instant;

use super::{Answer, Call, Inner, InnerBody, Place, Sent, ServiceShared};
use crate::{
    body::{ReplayBody, ResponseBody},
    report::Error,
    time::Timer,
};

type CallResult<R> = Result<Response<ResponseBody<R>>, Error>;
type Loop<'a, R> = Pin<Box<dyn Future<Output = CallResult<R>> + Send + 'a>>;
/// Is given the call that brought a response.
type OnResponse<S, B, R> = fn(Box<Call<S, B, R>>, &mut Response<ResponseBody<R>>);

/// How the inner service stood when the call was made.
pub(crate) enum Readiness {
    Ready,
    /// The call has to wait for it, and holds this place in a queue until then.
    Queued(Option<Place>),
}

pin_project! {
    // No bounds here: they would keep the compiler from proving this `Send` in `tokio::spawn`.
    pub(crate) struct CallFuture<'a, S, B, F, R> {
        // The first attempt, if nothing held it back.
        #[pin]
        first: Option<F>,
        sent: Option<Sent>,
        // Otherwise its head, which is dearer to make again than to keep.
        head: Option<Box<Parts>>,
        was_polled: bool,
        #[pin]
        timer: Timer,
        // The call, until the loop takes it.
        call: Option<Box<Call<S, B, R>>>,
        rest: Option<Loop<'a, R>>,
        on_response: OnResponse<S, B, R>,
    }
}

impl<S: Inner<B, R>, B: ReplayBody, R: InnerBody> CallFuture<'_, S, B, S::Future, R> {
    /// Starts a call. If it can, it calls `inner` right here, as tower's own layers do.
    #[inline(always)]
    pub(crate) fn new(
        service: &ServiceShared,
        inner: S,
        readiness: Readiness,
        request: Request<B>,
        on_response: OnResponse<S, B, R>,
    ) -> Self {
        let now = Instant::now();
        let (mut head, body) = request.into_parts();
        let mut call = Call::new(service, inner, &mut head, body, now);
        let (body, sent) = match readiness {
            Readiness::Ready => call.prepare_at_once(&mut head, now).unzip(),
            Readiness::Queued(place) => {
                call.place = place;
                (None, None)
            }
        };
        let mut unsent = None;
        Self {
            first: match body {
                Some(body) => Some(call.inner.call(Request::from_parts(head, body))),
                None => {
                    unsent = Some(Box::new(head));
                    None
                }
            },
            sent,
            head: unsent,
            was_polled: false,
            timer: Timer::default(),
            call: Some(call),
            rest: None,
            on_response,
        }
    }
}

impl<'a, S, B, F, R> Future for CallFuture<'a, S, B, F, R>
where
    S: Inner<B, R, Future = F> + 'a,
    B: ReplayBody,
    R: InnerBody,
{
    type Output = CallResult<R>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<CallResult<R>> {
        let mut this = self.project();
        if let (Some(call), Some(sent), Some(first)) = (
            &mut *this.call,
            &mut *this.sent,
            this.first.as_mut().as_pin_mut(),
        ) {
            let is_late = !std::mem::replace(this.was_polled, true) && !call.on_first_poll(sent);
            let answer = match is_late {
                true => Answer::TimedOut,
                false => ready!(call.poll_answer(first, sent, this.timer.as_mut(), cx)),
            };
            // A caller may keep a finished future, so it lets go of any permit now.
            this.first.set(None);
            this.timer.disarm();
            let (Some(mut call), Some(sent)) = (this.call.take(), this.sent.take()) else {
                unreachable!("seen above");
            };
            match answer {
                Answer::Response(response) if call.is_plain_success(&response) => {
                    call.end_plain_success(sent, &response);
                    let mut response = call.guard_body(response);
                    (this.on_response)(call, &mut response);
                    return Poll::Ready(Ok(response));
                }
                answer => {
                    *this.rest = Some(run(call, None, Some((sent, answer)), *this.on_response))
                }
            }
        }
        let rest = this.rest.get_or_insert_with(|| {
            let call = this.call.take().expect("polled after completion");
            run(call, this.head.take(), None, *this.on_response)
        });
        rest.as_mut().poll(cx)
    }
}

#[cold]
fn run<'a, S: Inner<B, R> + 'a, B: ReplayBody, R: InnerBody>(
    mut call: Box<Call<S, B, R>>,
    head: Option<Box<Parts>>,
    first: Option<(Sent, Answer<R>)>,
    on_response: OnResponse<S, B, R>,
) -> Loop<'a, R> {
    let first = first.map(Box::new);
    Box::pin(async move {
        let end = call.run(head, first).await;
        let mut response = call.finish(end)?;
        on_response(call, &mut response);
        Ok(response)
    })
}
