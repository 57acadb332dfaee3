//! Bodies that both ends can work out from a number, so that every byte is checked.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::sleep;

const CHUNK: usize = 16 << 10;
const BETWEEN_CHUNKS: Duration = Duration::from_millis(10);

/// The body of a GET, and of a POST and its answer.
pub(crate) fn small(id: u64) -> Bytes {
    noise(id, 1, 2 << 10)
}

/// One in 25 is past the 1 MiB that the layer records.
pub(crate) fn upload(id: u64) -> Bytes {
    if id.is_multiple_of(25) {
        noise(id, (1 << 20) + 1, 5 << 18)
    } else {
        noise(id, 1, 256 << 10)
    }
}

/// All versions of a file have one length, so that only the validator tells them apart.
pub(crate) fn download(id: u64, version: u32) -> Bytes {
    let length = (64 << 10) + (id % 4096) as usize * 101;
    noise(id ^ u64::from(version).rotate_right(32), length, length)
}

fn noise(seed: u64, shortest: usize, longest: usize) -> Bytes {
    let mut random = SmallRng::seed_from_u64(seed);
    let mut bytes = vec![0; random.random_range(shortest..=longest)];
    random.fill(&mut bytes[..]);
    bytes.into()
}

/// Slow enough that reloads, restarts and cancellations meet bodies under way.
pub(crate) fn trickle<E>(bytes: Bytes) -> impl Stream<Item = Result<Bytes, E>> {
    stream::iter((0..bytes.len()).step_by(CHUNK)).then(move |start| {
        let chunk = bytes.slice(start..bytes.len().min(start + CHUNK));
        async move {
            sleep(BETWEEN_CHUNKS).await;
            Ok(chunk)
        }
    })
}
