//! A multipart body without its boundary, which clients choose anew for each attempt.

use bytes::BufMut;
use memchr::memmem;

use super::MediaType;

/// The subtype, the other parameters, and the text between the delimiters, each after its length.
///
/// `None` unless the boundary occurs only in delimiters that are written exactly as RFC 2046 has
/// them. Parsers disagree on all other cases.
pub(super) fn canonical(media_type: &MediaType<'_>, body: &[u8]) -> Option<Vec<u8>> {
    let (boundaries, others): (Vec<_>, Vec<_>) =
        (media_type.parameters()).partition(|(name, _)| name.eq_ignore_ascii_case(b"boundary"));
    let [(_, boundary)] = boundaries[..] else {
        return None;
    };
    let is_plain = |byte: &u8| matches!(byte, b' '..=b'~') && !b"\"\\".contains(byte);
    if !(1..=70).contains(&boundary.len()) || !boundary.iter().all(is_plain) {
        return None;
    }

    let mut out = Vec::with_capacity(body.len());
    out.put_u64(others.len() as u64);
    let mut put = |piece: &[u8]| {
        out.put_u64(piece.len() as u64);
        out.put_slice(piece);
    };
    put(&media_type.sub.to_ascii_lowercase());
    for (name, value) in others {
        put(&name.to_ascii_lowercase());
        put(value);
    }

    let delimiter = [b"--", boundary].concat();
    let mut start = 0;
    for end in memmem::find_iter(body, &delimiter) {
        let piece = &body[start..end];
        let starts_on_new_line = start == 0 || piece.starts_with(b"\r\n");
        let ends_its_line = end == 0 || piece.ends_with(b"\r\n");
        (starts_on_new_line && ends_its_line).then(|| put(piece))?;
        start = end + delimiter.len();
    }
    let is_closed = start > 0 && matches!(&body[start..], b"--" | b"--\r\n");
    is_closed.then_some(out)
}
