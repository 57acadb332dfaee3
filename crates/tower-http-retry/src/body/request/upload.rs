//! A call's request body, across its attempts.

use std::task::{Context, Poll};

use bytes::Bytes;
use http::{header::CONTENT_LENGTH, request::Parts};
use tokio::time::Instant;

use super::{
    BodyFactory, Memory, Replay, ReplayBody, Source, checksum::Checksum, recorded::Stream,
    recording::Recording,
};
use crate::{body::MakeStatus, request::Snapshot};

pub(crate) struct Upload<B> {
    source: Source<B>,
    is_empty: bool,
    is_sent: bool,
    make_status: Option<MakeStatus>,
}

impl<B: ReplayBody> Upload<B> {
    #[inline]
    pub(crate) fn new(body: B, head: &Parts, limit: Option<usize>, memory: &Memory) -> Self {
        let Replay {
            source,
            mut is_empty,
            make_status,
        } = body.into_replay();
        if let Source::Stream(stream) = &source {
            let mut shared = stream.lock();
            let stated = shared.size.exact().or(content_length(head));
            is_empty |= stated == Some(0);
            shared.recording = match head.extensions.get::<BodyFactory<B>>() {
                Some(_) => Recording::Checksum(Checksum::default()),
                None => memory.recording(stated, limit),
            };
        }
        Self {
            source,
            is_empty,
            is_sent: false,
            make_status,
        }
    }

    /// The body for the next attempt. A stream must be reclaimed first, unless it is complete.
    #[inline]
    pub(crate) fn next(&mut self, head: &Snapshot) -> Option<B> {
        let is_repeat = std::mem::replace(&mut self.is_sent, true);
        Some(match &mut self.source {
            Source::Clones(body, clone, _) => clone(body),
            Source::Bytes(bytes, build) => build(bytes.clone()),
            Source::Stream(stream) => {
                if is_repeat && let Some(factory) = head.extension() {
                    *stream = reopen(stream, factory)?;
                }
                stream.open()
            }
        })
    }
}

fn content_length(head: &Parts) -> Option<u64> {
    let text = head.headers.get(CONTENT_LENGTH)?.to_str().ok()?;
    text.trim().parse().ok()
}

fn reopen<B: ReplayBody>(old: &Stream<B>, factory: &BodyFactory<B>) -> Option<Stream<B>> {
    let (checksum, progress) = {
        let old = old.lock();
        let Recording::Checksum(checksum) = &old.recording else {
            return None;
        };
        (checksum.next(), old.progress)
    };
    // A body that is no longer a stream, or is over before it starts, is not the same body.
    let Replay {
        source: Source::Stream(new),
        is_empty: false,
        ..
    } = (factory.0)().into_replay()
    else {
        return None;
    };
    new.lock().recording = Recording::Checksum(checksum);
    // Or `max_elapsed` would count from the first send again, and may have passed long ago.
    new.lock().progress = progress;
    Some(new)
}

impl<B> Upload<B> {
    #[inline]
    fn stream(&self) -> Option<&Stream<B>> {
        match &self.source {
            Source::Stream(stream) => Some(stream),
            Source::Clones(..) | Source::Bytes(..) => None,
        }
    }

    #[inline]
    pub(crate) fn make_status(&self) -> Option<MakeStatus> {
        self.make_status
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.is_empty
    }

    pub(crate) fn is_replayable(&self) -> bool {
        self.stream()
            .is_none_or(|stream| stream.lock().is_replayable())
    }

    /// Whether all of the body is in memory, so that two attempts can send it at once.
    pub(crate) fn is_complete(&self) -> bool {
        self.stream().is_none_or(|stream| {
            let shared = stream.lock();
            shared.ended && matches!(shared.recording, Recording::Frames(_))
        })
    }

    /// All of the body that any attempt has sent or still can, if that is known.
    pub(crate) fn sent(&self) -> Option<Bytes> {
        match &self.source {
            Source::Clones(body, clone, read) => read(clone(body)),
            Source::Bytes(bytes, _) => Some(bytes.clone()),
            Source::Stream(stream) => stream.lock().sent(),
        }
    }

    /// Whether the caller's own stream has failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.stream().is_some_and(|stream| stream.lock().failed)
    }

    /// When a streamed body last moved on.
    #[inline]
    pub(crate) fn progress(&self) -> Option<Instant> {
        self.stream()?.lock().progress
    }

    /// Takes the body back from earlier attempts, and says whether it can be sent again.
    pub(crate) fn poll_reclaim(&self, cx: &mut Context<'_>) -> Poll<bool> {
        self.stream()
            .map_or(Poll::Ready(true), |stream| stream.poll_reclaim(cx))
    }
}
