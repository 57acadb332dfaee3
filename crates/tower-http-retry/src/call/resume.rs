//! Lets a response body take its call up again, to fetch the rest of a cut download.

use http::{Method, Response};
use tokio::time::Instant;

use super::{Call, Inner, InnerBody};
use crate::{
    body::{Download, FetchRange, Fetching, ReplayBody, ResponseBody},
    policy::Repeatable,
};

impl<S: Inner<B, R> + 'static, B: ReplayBody, R: InnerBody> Call<S, B, R> {
    /// Hands the call to its response's body, if that could be resumed.
    #[inline]
    pub(crate) fn offer_resume(self: Box<Self>, response: &mut Response<ResponseBody<R>>) {
        if self.head.method() == Method::GET
            && let Some(download) = Download::of(response.status(), response.headers())
            && self.upload.is_complete()
            && self.head.extension() != Some(&Repeatable::No)
        {
            response.body_mut().resume_with(download, self);
        }
    }
}

impl<S: Inner<B, R> + 'static, B: ReplayBody, R: InnerBody> FetchRange<R> for Call<S, B, R> {
    /// The cut counts as a failed attempt, so the rest is a retry like any other: within the
    /// attempts, the deadline and the budget. After progress it needs no backoff.
    fn fetch(mut self: Box<Self>, download: Download, part_len: u64) -> Fetching<R> {
        let was_resumed = self.range.replace(Box::new(download)).is_some();
        self.state
            .on_cut(was_resumed && part_len > 0, Instant::now());
        self.has_ended = false;
        let random = if part_len > 0 { 0.0 } else { rand::random() };
        Box::pin(async move {
            let retry = async {
                let wait = self.decide(random).await?;
                self.wait(wait).await?;
                self.run(None, None).await
            };
            let end = retry.await;
            let response = self.finish(end).ok()?;
            Some((response, self as Box<dyn FetchRange<R>>))
        })
    }
}
