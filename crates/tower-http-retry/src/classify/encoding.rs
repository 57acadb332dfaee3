//! Undoes the compression of an error's body, within bounds.

use std::{borrow::Cow, io::Read};

use brotli_decompressor::{BrotliDecoderParameter, Decompressor};
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::HeaderMap;
use ruzstd::decoding::StreamingDecoder;

use super::{document::MAX_BODY, items};

/// A proxy may compress a body once more. No real response has more codings than that.
const MAX_CODINGS: usize = 2;
/// The largest window that zstd may use in HTTP (RFC 9659).
const MAX_ZSTD_WINDOW: u64 = 8 << 20;

/// `body` without its `Content-Encoding`, up to the length that is ever parsed.
///
/// `body` may be only a start. If none of it can be decoded, it is returned as it is.
pub(crate) fn decoded<'a>(headers: &HeaderMap, body: &'a [u8]) -> Cow<'a, [u8]> {
    let codings: Vec<_> = items(headers, "content-encoding")
        .map(str::to_ascii_lowercase)
        .filter(|coding| !matches!(coding.as_str(), "" | "identity"))
        .collect();
    if body.is_empty() || codings.len() > MAX_CODINGS {
        return body.into();
    }
    let plain = codings.iter().try_rfold(Cow::from(body), |body, coding| {
        decode(coding, &body).map(Cow::from)
    });
    plain.unwrap_or(body.into())
}

fn decode(coding: &str, body: &[u8]) -> Option<Vec<u8>> {
    match coding {
        "gzip" | "x-gzip" => read(MultiGzDecoder::new(body)),
        // Some servers leave out the zlib wrapper that HTTP asks for.
        "deflate" => read(ZlibDecoder::new(body)).or_else(|| read(DeflateDecoder::new(body))),
        "br" => {
            let mut decoder = Decompressor::new(body, 4096);
            // Otherwise a few bytes could ask for a window of 1 GiB. HTTP allows 16 MiB.
            decoder.set_parameter(BrotliDecoderParameter::BROTLI_DECODER_PARAM_LARGE_WINDOW, 0);
            read(decoder)
        }
        "zstd" => read(StreamingDecoder::new_with_max_window_size(body, MAX_ZSTD_WINDOW).ok()?),
        _ => None,
    }
}

/// What `decoder` gives before it ends or fails, if that is anything.
fn read(decoder: impl Read) -> Option<Vec<u8>> {
    let mut plain = Vec::new();
    let _ = decoder.take(MAX_BODY as u64).read_to_end(&mut plain);
    (!plain.is_empty()).then_some(plain)
}
