//! Carries a download on after its connection is cut.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{HeaderName, HeaderValue, Response};
use http_body::Body;
use sync_wrapper::SyncWrapper;
use tower::BoxError;

use super::{BodyError, Download, Item, ResponseBody, Source};
use crate::{
    body::data_len,
    classify::{self, Class},
};

/// The response to a request for the rest, if there was one, and the attempts spent so far.
pub(crate) type Reopening<R> =
    Pin<Box<dyn Future<Output = Option<(Response<ResponseBody<R>>, u32)>> + Send>>;

/// The call that a download came from, with its service and body types erased.
pub(crate) trait Reopen<R>: Send {
    /// The attempts that the call made for the first part.
    fn attempts(&self) -> u32;

    /// Makes the call again with these headers, as a retry after `spent` attempts.
    fn reopen(
        &mut self,
        headers: [(HeaderName, HeaderValue); 2],
        spent: u32,
        made_progress: bool,
    ) -> Option<Reopening<R>>;
}

pub(super) struct Resume<R> {
    download: Download,
    call: SyncWrapper<Box<dyn Reopen<R>>>,
    /// With the error to give if it comes to nothing.
    reopening: Option<(SyncWrapper<Reopening<R>>, BodyError)>,
    /// The part being read, once there has been a cut.
    part: Option<Part>,
}

#[derive(Clone, Copy)]
struct Part {
    start: u64,
    end: u64,
    spent: u32,
}

impl<R> Resume<R> {
    pub(super) fn new(download: Download, call: Box<dyn Reopen<R>>) -> Self {
        Self {
            download,
            call: SyncWrapper::new(call),
            reopening: None,
            part: None,
        }
    }

    pub(super) fn resumed(&self) -> Option<&Download> {
        (self.part.is_some() || self.reopening.is_some()).then_some(&self.download)
    }
}

impl<R> Resume<R>
where
    R: Body,
    R::Error: Into<BoxError>,
{
    pub(super) fn poll_frame(
        &mut self,
        mut source: Pin<&mut Source<R>>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Item>> {
        loop {
            if let Some((reopening, _)) = &mut self.reopening {
                let reopened = ready!(reopening.get_mut().as_mut().poll(cx));
                let error = self.reopening.take().map(|(_, error)| error);
                match reopened.and_then(|(response, spent)| self.join(response, spent)) {
                    Some(part) => source.set(part),
                    None => return Poll::Ready(error.map(Err)),
                }
            }

            let is_short = self.download.left().is_some_and(|left| left > 0);
            let error = match ready!(source.as_mut().poll_frame(cx)) {
                Some(Ok(frame)) if frame.is_data() || !is_short => {
                    self.download.advance(data_len(&frame));
                    if self
                        .part
                        .is_some_and(|part| self.download.position() > part.end)
                    {
                        let error = "a resumed part is longer than its range";
                        return Poll::Ready(Some(Err(BodyError::cut(error.into()))));
                    }
                    return Poll::Ready(Some(Ok(frame)));
                }
                None if !is_short => return Poll::Ready(None),
                Some(Err(error)) => error,
                // A server may answer with less than was asked for.
                Some(Ok(_)) | None => {
                    BodyError::cut(io::Error::from(io::ErrorKind::UnexpectedEof).into())
                }
            };

            // The transport may need this connection for the next request.
            source.set(Source::Ended);
            match self.reopen(&error) {
                Some(reopening) => self.reopening = Some((SyncWrapper::new(reopening), error)),
                None => return Poll::Ready(Some(Err(error))),
            }
        }
    }

    fn reopen(&mut self, error: &BodyError) -> Option<Reopening<R>> {
        let (_, finding) = classify::error(error);
        if finding.class != Class::Transient || self.download.left() == Some(0) {
            return None;
        }
        // That layer has tried already, and stacked layers must not multiply their attempts.
        if error.is_from_layer_beneath() {
            return None;
        }
        let call = self.call.get_mut();
        let (spent, made_progress) = match self.part {
            None => (call.attempts(), self.download.position() > 0),
            // Only resumes that bring nothing count against the call's attempts.
            Some(part) if self.download.position() > part.start => (part.spent - 1, true),
            Some(part) => (part.spent, false),
        };
        call.reopen(self.download.request(), spent, made_progress)
    }

    fn join(&mut self, response: Response<ResponseBody<R>>, spent: u32) -> Option<Source<R>> {
        let (head, body) = response.into_parts();
        let end = self
            .download
            .join(head.status, &head.headers, body.size_hint().exact())?;
        self.part = Some(Part {
            start: self.download.position(),
            end,
            spent,
        });
        // Nothing reads ahead in a resumed part, but bytes that were would be skipped here.
        body.extras.is_none().then_some(body.source)
    }
}
